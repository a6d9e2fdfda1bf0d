// Package watchdog finds the mismatches that no fingerprint shows, by asking peers on the control links for their
// latest calls.
//
// A fingerprint travels only where its call's data does. So ranks that disagree may wait for each other, or may all
// send and none receive. And a rank that makes another kind of call than a collective sends no fingerprint at all.
package watchdog

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/wait"
)

// A Watchdog is one rank's [endpoint.Watchdog].
type Watchdog struct {
	// Step names the call that the rank is making on the control links, if any.
	Step atomic.Pointer[string]

	self    *endpoint.Rank
	mesh    func() *bootstrap.Mesh
	replies []atomic.Pointer[datedReply] // by peer

	// While armed is set, timer will call check.
	armed atomic.Bool
	timer *time.Timer
}

// New returns a watchdog that will use the control links once the rank makes calls.
func New(self *endpoint.Rank, mesh func() *bootstrap.Mesh) *Watchdog {
	w := &Watchdog{self: self, mesh: mesh, replies: make([]atomic.Pointer[datedReply], len(self.Links))}
	w.timer = time.AfterFunc(time.Hour, w.check)
	w.timer.Stop()
	return w
}

// differ returns the first call in a peer's last reply that is not this rank's call of the same number, or nil.
func (w *Watchdog) differ(peer int) *fault.MismatchError {
	for _, theirs := range &w.last(peer).Calls {
		if theirs.Call.Sequence == 0 {
			continue
		}
		if mine := w.self.Log.Find(theirs.Call.Sequence); mine.Call.Sequence != 0 && mine.Call != theirs.Call {
			return &fault.MismatchError{Rank: w.self.Rank, Peer: peer, Mine: mine.Call, Theirs: theirs.Call}
		}
	}
	return nil
}

// compare fails the communicator if a peer's calls differ, and then returns its error.
func (w *Watchdog) compare(peer int) error {
	mismatch := w.differ(peer)
	if mismatch == nil {
		return nil
	}
	return w.self.Word.Fail(&fault.Error{Op: "collective", Rank: w.self.Rank, Peer: peer, Channel: fault.None, Err: mismatch})
}

// Ahead implements [endpoint.Watchdog].
func (w *Watchdog) Ahead(peer int) *abi.Fingerprint {
	r := w.recent(peer)
	for i := len(r.Calls) - 1; i >= 0 && r.Delivered; i-- {
		if r.Calls[i].Builtin != 0 {
			return &r.Calls[i].Call
		}
	}
	return nil
}

// checkEvery leaves the other ranks time to hear of a mismatch within a second.
const checkEvery = 4 * wait.MaxNap

// Alert implements [endpoint.Watchdog].
func (w *Watchdog) Alert() {
	if !w.armed.Load() && !w.armed.Swap(true) {
		w.timer.Reset(wait.Tick(checkEvery))
	}
}

// check asks the peers that are not known to have made this rank's last one-way call, until there are none.
func (w *Watchdog) check() {
	w.armed.Store(false)
	for _, peer := range w.unconfirmed() {
		w.Ask(peer)
		w.Alert()
	}
}

// unconfirmed compares calls with the linked peers' last replies. It returns the peers that are still there and had yet
// to begin this rank's last one-way call.
func (w *Watchdog) unconfirmed() (peers []int) {
	_, oneWay := w.self.Log.Marks()
	if oneWay == 0 || w.self.Word.Err() != nil {
		return nil
	}
	for peer := range w.linked {
		// A peer's last reply comes before it is seen to leave.
		left := w.self.Word.Left(peer)
		if w.compare(peer) != nil {
			return nil
		}
		if !left && !w.last(peer).hasBegun(oneWay) {
			peers = append(peers, peer)
		}
	}
	return peers
}

func (w *Watchdog) linked(yield func(int) bool) {
	for peer := range w.self.Links {
		if w.self.Links[peer].Load() != nil && !yield(peer) {
			return
		}
	}
}

// refresh waits for new replies from peers, but no longer than limit.
func (w *Watchdog) refresh(limit time.Duration, peers ...int) {
	began := time.Now()
	wait.Until(limit, func() bool {
		peers = slices.DeleteFunc(peers, func(peer int) bool { return w.last(peer).at.After(began) || w.self.Word.Left(peer) })
		for _, peer := range peers {
			w.mesh().Query(peer)
		}
		return len(peers) == 0 || w.self.Word.Err() != nil
	})
}

// Leave comes before the rank's goodbye, and takes up to limit. It returns a mismatch that no call is left to return,
// and gives the peers this rank's last calls, for those that they have yet to make.
func (w *Watchdog) Leave(limit time.Duration) error {
	if latest, _ := w.self.Log.Marks(); latest == 0 || w.self.Word.Err() != nil {
		return nil //nolint:nilerr // An earlier failure is for the calls to return.
	}
	w.refresh(limit, w.unconfirmed()...)
	for peer := range w.linked {
		_ = w.compare(peer)
		w.mesh().Reply(peer, w.Reply(peer))
	}
	if err := w.self.Word.Err(); errors.Is(err, fault.ErrMismatch) {
		return err
	}
	return nil
}

// isPeer checks the rank in an error, which may name none.
func (w *Watchdog) isPeer(rank int) bool {
	return rank >= 0 && rank < len(w.replies) && rank != w.self.Rank
}

// explainLimit is how long an error waits for a peer's log.
const explainLimit = 300 * time.Millisecond

// Explain moves a mismatch back to the first call that differs, if its fingerprints show that there may be an earlier one.
func (w *Watchdog) Explain(e *fault.MismatchError) {
	if !w.isPeer(e.Peer) || e.Mine.Sequence == e.Theirs.Sequence && e.Mine.Layout == e.Theirs.Layout {
		return
	}
	w.refresh(explainLimit, e.Peer)
	if first := w.differ(e.Peer); first != nil {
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
		for peer := range w.linked {
			theirs := w.recent(peer).latest()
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
	if !w.isPeer(peer) {
		return ""
	}
	if r := w.recent(peer); r.Step[0] != 0 {
		return fmt.Sprintf("; rank %d is in %q", peer, bytes.TrimRight(r.Step[:], "\x00"))
	}
	return ""
}
