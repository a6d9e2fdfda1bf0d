package endpoint

import (
	"sync"

	"github.com/ibchan/ibchan/internal/abi"
)

// A CallLog is a rank's [abi.CallLog], which its goroutines or its kernels write. Its methods may be called concurrently.
type CallLog struct {
	mu  sync.Mutex
	log *abi.CallLog
}

// Use sets the log's memory. Once it has returned, the earlier memory is no longer read.
func (l *CallLog) Use(log *abi.CallLog) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.log = log
}

func (l *CallLog) add(e *abi.LogEntry, oneWay bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.log.Latest, l.log.Entries[e.Call.Sequence%abi.LoggedCalls] = e.Call.Sequence, *e
	if oneWay {
		l.log.OneWay = e.Call.Sequence
	}
}

// Marks returns the numbers of the latest call and of the latest one-way call.
func (l *CallLog) Marks() (latest, oneWay uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.log == nil {
		return 0, 0
	}
	// A kernel's report of a stall may have overwritten the number of the next call.
	latest = l.log.Latest
	if l.find(latest+1).Call.Sequence != 0 {
		latest++
	}
	return latest, l.log.OneWay
}

// Find returns the entry of a call, which is zero if the log does not have it whole.
func (l *CallLog) Find(sequence uint32) abi.LogEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.find(sequence)
}

func (l *CallLog) find(sequence uint32) (e abi.LogEntry) {
	if l.log != nil {
		e = l.log.Entries[sequence%abi.LoggedCalls]
	}
	if e.Call.Sequence != sequence || e.Checksum != e.Sum() {
		return abi.LogEntry{}
	}
	return e
}

// Latest returns the entry of the latest call, as Find does.
func (l *CallLog) Latest() abi.LogEntry {
	latest, _ := l.Marks()
	return l.Find(latest)
}
