// Package gpurt runs one rank's kernels. It orders their launches, keeps the blocks of each resident
// together, turns their faults and stalls into errors and reports, and frees memory once they have ended.
package gpurt

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/ibgda"
	"github.com/ibchan/ibchan/internal/wait"
)

// pollEvery is how soon the host finds a broken context if nobody asks, which takes a call to the driver.
const pollEvery = 5 * wait.MaxNap

// Config is what a [Runtime] needs of its rank.
type Config struct {
	Self   *endpoint.Rank
	Device *gpu.Device
	// Memory gets all that the runtime allocates. [Runtime.Close] frees it.
	Memory *alloc.Closers
	// Job is the same on all ranks of a communicator, and differs between communicators.
	Job string
	// WorldRank is the rank's number in the communicator that Connect made, from which this one may descend.
	WorldRank int
	Share     Share
	// HoldStreams and ReportAfter are as in private.Options.
	HoldStreams bool
	ReportAfter time.Duration
}

// A Runtime is the GPU side of one rank: the state that its kernels use, the order of their
// launches, and the errors that pass between them and the host.
type Runtime struct {
	launcher
	cfg  Config
	self *endpoint.Rank
	view abi.Comm
	// table holds a State, and all peers' tallies, endpoints and keys. Each peer has a key for each of nics.
	table alloc.Block
	nics  int
	// stream is that of the last launch, and done is recorded behind that launch.
	stream atomic.Pointer[gpu.StreamHandle]
	done   *cuda.Event

	// open is held for reading while status or done is used outside a launch.
	open   sync.RWMutex
	closed bool
	status *abi.Status

	stopWatch chan struct{}
	watcher   sync.WaitGroup
	// aheadCall is the last collective that kernels were told a peer has gone on to.
	aheadCall atomic.Pointer[abi.Fingerprint]
	// oneWay is the last one-way call that the watchdog has been told of.
	oneWay uint32
	// lastOverdue is when a wait was last found long enough to report.
	lastOverdue time.Time
}

// New allocates the status block, and starts to watch it. Kernels that use links need [Runtime.Allocate] too.
func New(cfg Config) (*Runtime, error) {
	self, g, size := cfg.Self, cfg.Self.Geometry, len(cfg.Self.Links)
	status, err := alloc.Host(cfg.Memory, cfg.Device, abi.SizeOf[abi.Status]()+size*abi.SizeOf[abi.PeerStatus]())
	if err != nil {
		return nil, err
	}
	done, err := (*cuda.Device)(cfg.Device).NewEvent()
	if err != nil {
		return nil, err
	}
	cfg.Memory.Add(done)
	done.LimitPauses(self.Timeout / 4) // Peers may be waiting for the launch.
	k := &Runtime{
		launcher: launcher{resident: make(map[launchShape]int)},
		cfg:      cfg, self: self, done: done,
		status:    abi.At[abi.Status](status.Addr()),
		stopWatch: make(chan struct{}),
		view: abi.Comm{
			Status: status.Addr(), TimeoutNanos: uint64(self.Timeout),
			Rank: uint32(self.Rank), Size: uint32(size), Channels: uint32(g.Channels),
			Depth: uint32(g.Depth), SlotBytes: uint32(g.SlotBytes), QueueDepth: uint16(g.QueueDepth), VC: abi.VCUser,
		},
	}
	if cfg.Share.Ranks > 1 {
		if k.replays, err = (*cuda.Device)(cfg.Device).NewReplayOrder(); err != nil {
			return nil, err
		}
		cfg.Memory.Add(k.replays)
	}
	if cfg.HoldStreams {
		k.status.Hold = 1
	}
	self.Log.Use(&k.status.Log)
	launches.add(k)
	k.watcher.Go(k.watch)
	return k, nil
}

// View returns the communicator as its kernels see it. Allocate and NewEventRing fill in their parts.
func (k *Runtime) View() *abi.Comm { return &k.view }

// Done returns the event behind the last launch, which tells when memory that kernels use can be freed.
func (k *Runtime) Done() *cuda.Event { return k.done }

// Busy reports whether a kernel has yet to end. A fault in any kernel of
// the process breaks the GPU's context, and shows here.
func (k *Runtime) Busy() bool {
	k.open.RLock()
	defer k.open.RUnlock()
	if k.closed {
		return false
	}
	done, err := k.done.Done()
	if err != nil {
		_ = k.fail("kernel", err)
	}
	return err == nil && !done
}

// Stop ends the kernels' waits. It comes before Close, which follows an error.
func (k *Runtime) Stop() { atomic.StoreUint32(&k.status.Failed, 1) }

// ReleaseStreams lets kernels that have failed end. The status must not have been freed.
func (k *Runtime) ReleaseStreams() { atomic.StoreUint32(&k.status.Hold, 0) }

// Running is like Busy, but never fails the communicator.
func (k *Runtime) Running() bool {
	k.open.RLock()
	defer k.open.RUnlock()
	return !k.closed && k.done.Running()
}

// CollectFault makes a kernel's error the communicator's.
func (k *Runtime) CollectFault() {
	k.open.RLock()
	defer k.open.RUnlock()
	if k.closed || !k.faulted() {
		return
	}
	s, self := k.status, k.self
	err := &fault.Error{Op: "kernel", Rank: self.Rank, Peer: int(s.Peer), Channel: int(s.Channel)}
	switch s.Fault {
	case abi.FaultTimeout:
		err.Err = fault.TimedOut(s.Awaited, err.Peer, self.Timeout)
	case abi.FaultPeerLeft:
		err.Err = fault.PeerLeft(s.Awaited, err.Peer)
	case abi.FaultMismatch:
		err.Err = &fault.MismatchError{Rank: self.Rank, Peer: err.Peer, Mine: s.Mine, Theirs: s.Theirs}
	case abi.FaultPeerAhead:
		err.Err = fault.PeerAhead(s.Awaited, err.Peer, k.aheadCall.Load())
	case abi.FaultUnlinked:
		err.Err = errors.New("the peer, or its part of a window, is not linked; call Prepare before the launch")
	case abi.FaultRange:
		err.Err = errors.New("a peer, a channel, a group or a range of a window is out of bounds")
		if cause := s.Cause(); cause != "" {
			err.Err = fault.New(fault.ErrAborted, "%s", cause)
		}
	case abi.FaultCompletion:
		channel := err.Channel
		if channel == fault.None {
			channel = self.Geometry.Channels
		}
		// Only senders fail: credits are expendable.
		q := self.Links[err.Peer].Load().Queues[abi.Column(channel, int(ib.Send))]
		err.Err = self.Blame(err.Peer, q.(*ibgda.Queue).Explain(s.Failure))
	default:
		err.Err = fmt.Errorf("unknown fault %d", s.Fault)
	}
	_ = self.Word.Fail(err)
}

// watch polls the status block, since neither kernels nor the host can interrupt the other.
func (k *Runtime) watch() {
	faulted := make(chan struct{}, 1)
	defer wait.Watch(wait.MaxNap, func() bool {
		k.pollPeers()
		return k.faulted()
	}, faulted)()
	wait.Every(pollEvery, k.stopWatch, faulted, func() {
		k.Busy()
		k.CollectFault()
	})
}

func (k *Runtime) fail(op string, err error) error {
	return k.self.Word.Fail(fault.At(op, k.self.Rank, err))
}

func (k *Runtime) faulted() bool { return atomic.LoadUint32((*uint32)(&k.status.Fault)) != 0 }

// Hold delays the return of Quiesce until Release.
func (k *Runtime) Hold() { k.holds.Add(1) }

// Release ends a hold.
func (k *Runtime) Release() { k.holds.Add(-1) }

// Quiesce waits until no call has a hold, and then up to limit for the kernels to end. They end
// promptly after a failure, unless the caller's own work is ahead of them.
func (k *Runtime) Quiesce(limit time.Duration) {
	wait.Until(math.MaxInt64, func() bool { return k.holds.Load() == 0 })
	wait.Until(limit, func() bool { return !k.Busy() })
}

// Close frees [Config.Memory], which holds the status and the event, once no kernel can
// be using it. The communicator has failed or closed, so no more are launched.
func (k *Runtime) Close() error {
	close(k.stopWatch)
	k.watcher.Wait()
	k.self.Log.Use(nil)
	k.open.Lock()
	k.closed = true
	k.open.Unlock()
	// The kernels may still be running, or be captured in graphs that have not been destroyed.
	return k.done.FreeAfter(0, func() error {
		launches.remove(k)
		return alloc.Release(k.cfg.Device, k.cfg.Memory)
	})
}
