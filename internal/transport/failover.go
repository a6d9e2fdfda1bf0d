package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/proxy"
)

// A failover keeps one ibrc link working when its queue pairs, ports or connections fail.
//
// The two ends work in rounds on the control links. In a round they tell each other what has failed, ping pairs of ports
// until each lane has one that works, and then move all the link's queues to new queue pairs. Either end begins a round
// by notifying the other, and each sends one notification for each round, so both take the same number.
type failover struct {
	*nicAttempt
	proxied []*proxy.Queue

	// mu guards what decides whether a round is due.
	mu sync.Mutex
	// active is set once the link is made. alarmed says that something has happened at this end since the last round began.
	active, alarmed, running bool
	notices, rounds          int
	retry                    *time.Timer
	portCameUp               atomic.Bool

	// The rest is for whoever takes the rounds, one goroutine at a time.
	notified bool // of the next round
	// ended says that a round has broken off. The peer may still be in it, and would take another for its next step.
	ended bool
	// names lists this end's ports: the link's own, and then the host's others. opened is by position there.
	names  []string
	opened map[int]*linkPort
	// at is the pair that stands in for each of the link's own NICs.
	at []portPair
	// unmoved says that the queues have no working queue pairs, since a move has failed or the link is not yet made.
	unmoved bool
	flaps   map[portPair]*flapCount
	pause   time.Duration
	// since is when the present outage was found, and cause is its first error.
	since time.Time
	cause string

	// detours is by own NIC, and nil for one that is in use. The lock of the windows guards it.
	detours []*detour

	report atomic.Pointer[failoverReport]
}

// failovers are those of a rank's links.
type failovers struct {
	byPeer []atomic.Pointer[failover]

	mu      sync.Mutex
	stopped bool
	running sync.WaitGroup
}

func (fs *failovers) all(yield func(*failover) bool) {
	for peer := range fs.byPeer {
		if f := fs.byPeer[peer].Load(); f != nil && !yield(f) {
			return
		}
	}
}

func (fs *failovers) start(run func()) (started bool) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if !fs.stopped {
		fs.running.Go(run)
	}
	return !fs.stopped
}

// stop waits for the rounds under way, which the communicator's error has ended.
func (fs *failovers) stop() {
	fs.mu.Lock()
	fs.stopped = true
	fs.mu.Unlock()
	fs.running.Wait()
	for f := range fs.all {
		f.retry.Stop()
	}
}

// Failovers yields the peers whose links can fail over, and whether each link is at that now and may yet find a way.
func (ls *Links) Failovers(yield func(peer int, underWay bool) bool) {
	for f := range ls.failovers.all {
		if ls.self.Links[f.peer].Load() == nil || ls.self.Word.Left(f.peer) {
			continue
		}
		f.mu.Lock()
		running := f.running
		f.mu.Unlock()
		if !yield(f.peer, running && f.report.Load().noWay == "") {
			return
		}
	}
}

// canFailOver reports whether the network's links have a failover.
func (n *network) canFailOver() bool { return n.transport == IBRC && !n.ls.cfg.NoFailover }

// newFailover follows the exchange of offers, and so any notification that asked for the link.
func newFailover(a *nicAttempt, queues []*proxy.Queue) *failover {
	f := &failover{
		nicAttempt: a, proxied: queues, names: a.ports.hostPortNames(), opened: make(map[int]*linkPort),
		flaps: make(map[portPair]*flapCount), detours: make([]*detour, len(a.ports.nics)),
	}
	for nic, p := range a.ports.watched {
		f.at, f.opened[nic] = append(f.at, ownPair(nic)), &linkPort{p, a.ownKeys[nic]}
	}
	f.report.Store(&failoverReport{nics: a.ports.nicNames()})
	f.retry = time.AfterFunc(time.Hour, f.alarm)
	f.retry.Stop()
	a.ls.failovers.byPeer[a.peer].Store(f)
	return f
}

func (f *failover) activate() {
	down := slices.ContainsFunc(f.ports.watched, (*port).isDown)
	f.update(func() { f.active, f.alarmed = true, f.alarmed || down })
}

// alarm says that the link may need a round. Like onNotify, it does not block.
func (f *failover) alarm()    { f.update(func() { f.alarmed = true }) }
func (f *failover) onNotify() { f.update(func() { f.notices++ }) }

func (f *failover) update(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	if f.active && !f.running && (f.alarmed || f.notices > f.rounds) {
		f.running = f.ls.failovers.start(f.run)
	}
}

// takeAlarm reports whether run has more to do, and whether the peer has asked for it.
func (f *failover) takeAlarm() (due, asked bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	asked = f.notices > f.rounds && !f.ended
	f.running, f.alarmed = asked || f.alarmed, false
	return f.running, asked
}

func (f *failover) run() {
	for due, asked := f.takeAlarm(); due; due, asked = f.takeAlarm() {
		if !f.ended && (asked || f.mustMove() || f.isDetoured() || errors.Join(f.faults()...) != nil) {
			f.takeRound()
		}
		if !f.ended {
			continue
		}
		// Only a call that needs the peer is to fail, so credits must not hold up the reading of what it has delivered.
		for _, q := range f.proxied {
			q.Abandon()
		}
	}
}

func (f *failover) takeRound() {
	ls := f.ls
	err := f.round(ls.cfg.Working, anyPair)
	if err == nil || isRefused(err) {
		f.scheduleRetry(err != nil)
		return
	}
	f.ended = true
	if !errors.Is(err, bootstrap.ErrLeft) && ls.cfg.Working.Err() == nil {
		_ = ls.cfg.Fail("failover", fmt.Errorf("the link to rank %d: %w", f.peer, err))
	}
}

// scheduleRetry has the link look again for a way, if it has none, or for its own ports, if it is not on them.
func (f *failover) scheduleRetry(stuck bool) {
	unit, portCameUp := f.ls.failbackTime(), f.portCameUp.Swap(false)
	soon := unit / 64
	switch {
	case !stuck && !f.isDetoured():
		f.retry.Stop()
		return
	case portCameUp:
		f.pause = soon // The port may get its address and its routes a little after its event.
	case stuck:
		f.pause = min(max(2*f.pause, soon), unit)
	default:
		f.pause = min(cmp.Or(2*f.pause, unit), 8*unit)
	}
	f.retry.Reset(f.pause)
}

// notify tells the peer of the next round, once.
func (f *failover) notify(ctx context.Context) error {
	if f.notified {
		return nil
	}
	f.notified = true
	return f.ls.cfg.Mesh.Notify(ctx, f.peer)
}

// round moves the link if that is needed or would be better. Both ends get a refusedError if it is left with no way.
func (f *failover) round(ctx context.Context, worst pairRank) error {
	err := f.notify(ctx)
	f.notified = false
	f.mu.Lock()
	f.rounds++
	f.mu.Unlock()
	if err != nil {
		return err
	}
	s, err := f.beginSurvey(ctx)
	if err != nil {
		return err
	}
	if cause := cmp.Or(s.faults...); cause != nil && f.since.IsZero() {
		f.noteOutage(s, cause)
	}
	next, err := s.choose(ctx, worst)
	if err == nil && (f.mustMove() || !slices.Equal(next, f.at)) {
		err = f.move(ctx, s, next)
	}
	if isRefused(err) {
		f.noteNoWay(err)
	}
	return err
}

// faults says, by own NIC, why the port or the queue pairs that stand in for it at this end do not work. Most are nil.
func (f *failover) faults() []error {
	errs := make([]error, len(f.at))
	for column, q := range f.proxied {
		for lane, e := range q.Interruptions() {
			if e != nil {
				errs[f.n.routes(column)[lane].NIC] = fmt.Errorf("%s: %w", e.NIC, e.Err)
			}
		}
	}
	for nic, pair := range f.at {
		if p := f.opened[f.mine(pair)]; p.isDown() {
			errs[nic] = fmt.Errorf("%s: %w", p.name(), errPortDown)
		}
	}
	return errs
}

// mustMove reports whether an outage has yet to be ended by a move. Both ends get the same answer.
func (f *failover) mustMove() bool { return f.unmoved || !f.since.IsZero() }

func (f *failover) isDetoured() bool {
	for nic, pair := range f.at {
		if pair != ownPair(nic) {
			return true
		}
	}
	return false
}
