// Package watchdog finds the mismatches that no fingerprint shows, by asking peers on the control links for their
// latest calls.
//
// A fingerprint travels only where its call's data does. So ranks that disagree may wait for each other, or may all
// send and none receive. And a rank that makes another kind of call than a collective sends no fingerprint at all.
package watchdog

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/wait"
)

// A Watchdog is one rank's [endpoint.Watchdog].
type Watchdog struct {
	// Step names the call that the rank is making on the control links, if any.
	Step atomic.Pointer[string]

	self  *endpoint.Rank
	query func(peer int) (reply []byte, replied time.Time)

	// While armed is set, timer will call check. seen is the latest one-way call as of the last check.
	armed atomic.Bool
	timer *time.Timer
	seen  atomic.Uint32
}

// New returns a watchdog that asks peers by query, which is bootstrap.Mesh.Query. It has nothing to close.
func New(self *endpoint.Rank, query func(peer int) ([]byte, time.Time)) *Watchdog {
	w := &Watchdog{self: self, query: query}
	w.timer = time.AfterFunc(time.Hour, w.check)
	w.timer.Stop()
	return w
}

// A reply is a rank's answer to a peer.
type reply struct {
	// Calls ends with the latest. It reaches back to any call whose fingerprint a peer has yet to read.
	Calls [2 * abi.FingerprintBuffers]abi.LogEntry
	// Delivered says that all that the rank had sent that peer by then has arrived.
	Delivered bool
	Step      [16]byte
}

func (r *reply) latest() *abi.LogEntry { return &r.Calls[len(r.Calls)-1] }

// Reply answers a peer's query. The rank's links must not have been freed.
func (w *Watchdog) Reply(peer int) []byte {
	r := reply{Delivered: true}
	if step := w.Step.Load(); step != nil {
		copy(r.Step[:], *step)
	}
	latest, _ := w.self.Log.Marks()
	for i := range r.Calls {
		r.Calls[i] = w.self.Log.Find(latest - uint32(len(r.Calls)-1-i))
	}
	if link := w.self.Links[peer].Load(); link != nil {
		r.Delivered = !slices.ContainsFunc(link.Queues, func(q endpoint.Queue) bool { return !q.Idle() })
	}
	body, _ := binary.Append(nil, binary.BigEndian, &r) // Its size is fixed.
	return body
}

// ask returns a peer's recent answer, which is zero if there is none. It does not wait.
func (w *Watchdog) ask(peer int) *reply {
	r := new(reply)
	body, _ := w.query(peer)
	_, _ = binary.Decode(body, binary.BigEndian, r) // It leaves r as it is if the body is short.
	return r
}

// differ returns the first of a peer's calls that is not this rank's call of the same number, or nil.
func (w *Watchdog) differ(peer int, r *reply) *fault.MismatchError {
	for _, theirs := range r.Calls {
		mine := w.self.Log.Find(theirs.Call.Sequence)
		if mine.Call.Sequence != 0 && mine.Call != theirs.Call {
			return &fault.MismatchError{Rank: w.self.Rank, Peer: peer, Mine: mine.Call, Theirs: theirs.Call}
		}
	}
	return nil
}

// Compare implements [endpoint.Watchdog].
func (w *Watchdog) Compare(peer int) error {
	if mismatch := w.differ(peer, w.ask(peer)); mismatch != nil {
		return mismatch
	}
	return nil
}

// Ahead implements [endpoint.Watchdog].
func (w *Watchdog) Ahead(peer int) *abi.Fingerprint {
	if r := w.ask(peer); r.Delivered && r.latest().Builtin != 0 {
		return &r.latest().Call
	}
	return nil
}

// Alert implements [endpoint.Watchdog].
func (w *Watchdog) Alert() {
	if !w.armed.Load() && !w.armed.Swap(true) {
		w.timer.Reset(wait.Tick(wait.MaxNap))
	}
}

// check compares calls with the linked peers, until they have all got as far as this rank's last one-way call. It
// waits for a pause in such calls, since each call's fingerprint also vouches for those before it.
func (w *Watchdog) check() {
	w.armed.Store(false)
	_, oneWay := w.self.Log.Marks()
	if w.self.Word.Err() != nil {
		return
	}
	if w.seen.Swap(oneWay) != oneWay {
		w.Alert()
		return
	}
	for peer, r := range w.askLinked {
		if mismatch := w.differ(peer, r); mismatch != nil {
			_ = w.self.Word.Fail(&fault.Error{Op: "collective", Rank: w.self.Rank, Peer: peer, Channel: fault.None, Err: mismatch})
			return
		}
		if latest := r.latest().Call.Sequence; latest == 0 || int32(latest-oneWay) < 0 {
			w.Alert()
		}
	}
}

func (w *Watchdog) askLinked(yield func(int, *reply) bool) {
	for peer := range w.self.Links {
		if w.self.Links[peer].Load() != nil && !w.self.Word.Left(peer) && !yield(peer, w.ask(peer)) {
			return
		}
	}
}

// explainLimit is how long an error waits for a peer's log.
const explainLimit = 300 * time.Millisecond

// Explain moves a mismatch back to the first call that differs, if its fingerprints show that there may be an earlier one.
func (w *Watchdog) Explain(e *fault.MismatchError) {
	if e.Mine.Sequence == e.Theirs.Sequence && e.Mine.Layout == e.Theirs.Layout {
		return
	}
	began := time.Now()
	wait.Until(explainLimit, func() bool {
		_, replied := w.query(e.Peer)
		return replied.After(began) || w.self.Word.Err() != nil || w.self.Word.Left(e.Peer)
	})
	if first := w.differ(e.Peer, w.ask(e.Peer)); first != nil {
		*e = *first
	}
}

// WatchStep fails the communicator if a peer makes a collective in place of op, a call on the control links. callsMade
// counts this rank's collectives, if it can.
func (w *Watchdog) WatchStep(op string, callsMade func() (uint32, bool)) (stop func()) {
	began, stopped := time.Now(), make(chan struct{})
	poll := func() {
		if time.Since(began) < abi.StallTime {
			return
		}
		// No rank can end the call while this one is here. So a peer that has begun more
		// collectives than this rank has made one of them in place of the call.
		for peer, r := range w.askLinked {
			theirs := &r.latest().Call
			if theirs.Sequence == 0 {
				continue
			}
			if calls, ok := callsMade(); ok && int32(theirs.Sequence-calls) > 0 {
				_ = w.self.Word.Fail(fault.At(op, w.self.Rank,
					fault.New(fault.ErrMismatch, "rank %d calls %q where rank %d makes %s", w.self.Rank, op, peer, fault.NameCall(theirs))))
			}
		}
	}
	var watcher sync.WaitGroup
	watcher.Go(func() { wait.Every(wait.MaxNap, stopped, nil, poll) })
	return func() {
		close(stopped)
		watcher.Wait()
	}
}

// DescribeStep says which call a peer was lately making on the control links, for the end of an error.
func (w *Watchdog) DescribeStep(peer int) string {
	if r := w.ask(peer); r.Step[0] != 0 {
		return fmt.Sprintf("; rank %d is in %q", peer, bytes.TrimRight(r.Step[:], "\x00"))
	}
	return ""
}
