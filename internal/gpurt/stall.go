package gpurt

import (
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/internal/fault"
)

func (k *Runtime) peerStatus(peer int) *abi.PeerStatus {
	return abi.At[abi.PeerStatus](k.view.Status + uint64(abi.SizeOf[abi.Status]()+peer*abi.SizeOf[abi.PeerStatus]()))
}

// pollPeers tells the kernels which peers have left or gone ahead, and takes their reports of
// long waits. One goroutine calls it, and it does not block.
func (k *Runtime) pollPeers() {
	if _, oneWay := k.self.Log.Marks(); oneWay != k.oneWay {
		k.oneWay = oneWay
		k.self.Watchdog.Alert()
	}
	var overdue [abi.Stalls][]int
	for peer := range len(k.self.Links) {
		s := k.peerStatus(peer)
		if k.self.Word.Gone(peer) {
			atomic.StoreUint32(&s.Gone, 1)
		}
		var ahead *abi.Fingerprint
		for kind := range abi.Stall(abi.Stalls) {
			waited := time.Duration(atomic.SwapUint32(&s.Stalled[kind], 0)) * abi.StallTime
			switch {
			case waited == 0 || kind == abi.StallNIC:
			case kind == abi.StallMessage:
				ahead = k.self.Watchdog.Ahead(peer)
			default:
				k.self.Watchdog.Ask(peer)
			}
			if k.cfg.ReportAfter > 0 && waited >= k.cfg.ReportAfter {
				overdue[kind] = append(overdue[kind], peer)
			}
		}
		k.markAhead(s, ahead)
	}
	k.report(overdue)
}

func (k *Runtime) markAhead(s *abi.PeerStatus, call *abi.Fingerprint) {
	if call == nil {
		atomic.StoreUint32(&s.Ahead, 0)
		return
	}
	// The peer may be several calls ahead. The kernel heeds the mark only until it has begun the next.
	latest, _ := k.self.Log.Marks()
	if next := latest + 1; int32(call.Sequence-next) >= 0 {
		k.aheadCall.Store(call)
		atomic.StoreUint32(&s.Sequence, next)
		atomic.StoreUint32(&s.Ahead, 1)
	}
}

// reportQuiet is how long no wait may have been overdue before the next is taken for a new one.
const reportQuiet = 5 * time.Second

// report says once whom the kernels have long been waiting for. overdue is by kind of wait.
func (k *Runtime) report(overdue [abi.Stalls][]int) {
	for kind, peers := range overdue {
		if len(peers) == 0 {
			continue
		}
		if time.Since(k.lastOverdue) > reportQuiet {
			call := "a send or a receive"
			if abi.Stall(kind) != abi.StallMessage {
				call = fault.NameCall(new(k.self.Log.Latest().Call))
			}
			// A full pipe must not hold up the watch.
			go fmt.Fprintf(os.Stderr, "ibchan: rank %d of %d: still waiting after %v for %s in %s\n",
				k.self.Rank, len(k.self.Links), k.cfg.ReportAfter, bootstrap.NameRanks(peers), call)
		}
		k.lastOverdue = time.Now()
		return
	}
}
