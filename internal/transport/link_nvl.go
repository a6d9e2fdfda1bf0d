package transport

import (
	"context"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cma"
	"github.com/ibchan/ibchan/nvl"
)

// A rank offers each peer's rings with that peer's rank as the key. Other keys lie above all ranks.
const (
	beaconKey      = 1 << 32
	multicastKey   = beaconKey + 1
	fanoutKey      = beaconKey + 2
	firstWindowKey = beaconKey + 3
)

// listen starts the server with a page on offer, by which peers learn that they
// share the host before anybody allocates rings for them. If that fails, listenErr
// becomes the reason why nvl reaches nobody.
func (ls *Links) listen() {
	ls.gpuPaths.byMNNVL = make([]bool, ls.size())
	if ls.server, ls.listenErr = nvl.Listen(ls.cfg.Mesh.Secret()); ls.listenErr != nil {
		return
	}
	ls.acceptBuffers()
	beacon, err := nvl.Alloc(1, nil)
	if err == nil {
		ls.cfg.Memory.Add(beacon)
		err = ls.server.Offer(beaconKey, beacon)
	}
	ls.listenErr = err
}

// An nvlAttempt is a try at linking one peer by nvl.
type nvlAttempt struct {
	ls    *Links
	peer  int
	shape abi.Shape
	// device has the rings, and is nil for host memory. If that is in place of GPU memory, noPeerAccess says why.
	device       *gpu.Device
	noPeerAccess string

	local                 *nvl.Segment
	localAddr, remoteAddr uint64
	memory                alloc.Closers
	// process is as in an endpoint.Link.
	process *cma.Process
}

// tryNVL fills in l if the two ranks can map each other's memory, and otherwise
// notes why not. Both get the same answer.
func (ls *Links) tryNVL(ctx context.Context, l *link) error {
	a := &nvlAttempt{ls: ls, peer: l.path.Peer, shape: ls.cfg.Shape, device: ls.cfg.Device}
	a.shape.LL = ls.cfg.Device != nil && ls.size() <= abi.LLRanks
	err := a.run(ctx)
	if err == nil {
		ls.cfg.Memory.Add(&a.memory)
		l.Row = a.shape.Row(a.localAddr, a.remoteAddr, true, ls.cfg.Origin)
		l.Process = a.process
		l.path.Transport, l.path.Rings = NVL, hostMemory
		if a.device != nil {
			l.path.Rings = gpuMemory
		}
		if a.noPeerAccess != "" {
			l.path.Refused = []ib.Refusal{{What: "peer access", Reason: a.noPeerAccess}}
		}
		return nil
	}
	freeErr := a.discard()
	switch {
	case freeErr != nil || !isRefused(err):
		return errors.Join(err, freeErr)
	case ls.cfg.NICTransport == "":
		return fmt.Errorf("nvl cannot reach rank %d: %w; leave Transport and IBCHAN_TRANSPORT unset to fall back on ibrc", a.peer, err)
	}
	l.path.Refused = []ib.Refusal{{What: NVL, Reason: err.Error()}}
	return nil
}

func (a *nvlAttempt) run(ctx context.Context) (err error) {
	ls, address := a.ls, ""
	if err := ls.cfg.Roster.apart(ls.self.Rank, a.peer); err != nil {
		return refusedError{err}
	}
	if ls.listenErr == nil {
		address = ls.server.Address()
		defer ls.server.Withdraw(uint64(a.peer))
	}
	if ls.addresses[a.peer], err = swap(ctx, ls.cfg.Mesh, a.peer, address, ls.listenErr); err != nil {
		return err
	}
	mnnvl := a.tryMNNVL(ctx)
	if !isRefused(mnnvl) {
		return mnnvl
	}
	// Containers of one machine may look like several.
	if a.local != nil {
		if err := a.discard(); err != nil {
			return err
		}
	}
	if err := a.steps(ctx, a.reach); err != nil {
		return withMNNVLRefusal(err, mnnvl)
	}
	if a.device != nil {
		return a.linkGPUs(ctx)
	}
	if err := a.steps(ctx, a.offer, a.mapAndProbe, a.checkProbe); err != nil {
		return err
	}
	return a.probeSingleCopy(ctx)
}

// probeSingleCopy finds out whether each rank can read the other's memory. If not, all their data goes through the rings.
func (a *nvlAttempt) probeSingleCopy(ctx context.Context) error {
	if a.ls.size() < 3 {
		return nil // A single copy pays only if several peers share the sender's work.
	}
	peer, err := swap(ctx, a.ls.cfg.Mesh, a.peer, cma.Self(), nil)
	if err != nil {
		return err
	}
	process, cause := cma.Open(peer)
	if cause != nil {
		a.ls.cfg.Logger.Debug("no single copy", "peer", a.peer, "error", cause)
	}
	mutual, err := swap(ctx, a.ls.cfg.Mesh, a.peer, cause == nil, nil)
	if mutual {
		a.process = process
	}
	return err
}

func (a *nvlAttempt) steps(ctx context.Context, steps ...func(context.Context) error) error {
	return inStep(ctx, a.ls.cfg.Mesh, a.peer, steps...)
}

// discard frees the rings of a try that has failed.
func (a *nvlAttempt) discard() error {
	if a.local != nil {
		a.ls.server.Withdraw(uint64(a.peer))
	}
	return alloc.Release(a.ls.cfg.Device, &a.memory)
}

func (a *nvlAttempt) reach(ctx context.Context) error {
	ls := a.ls
	beacon, err := nvl.Map(ctx, ls.addresses[a.peer], ls.cfg.Mesh.Secret(), beaconKey, nil)
	if err != nil {
		return err
	}
	return beacon.Close()
}

func (a *nvlAttempt) bytes() int { return a.shape.ControlBytes() + a.shape.RingBytes() }

func (a *nvlAttempt) offer(context.Context) (err error) {
	if a.local, err = nvl.Alloc(a.bytes(), a.device); err != nil {
		return err
	}
	if a.localAddr, err = a.ls.keep(&a.memory, a.local); err != nil {
		return err
	}
	if err := alloc.BlockOf(a.local).Write(0, a.shape.Control(a.ls.cfg.Origin)); err != nil {
		return err
	}
	return a.ls.server.Offer(uint64(a.peer), a.local)
}

func (a *nvlAttempt) mapAndProbe(ctx context.Context) error {
	remote, err := a.ls.mapPeer(ctx, a.peer, uint64(a.ls.self.Rank), a.bytes(), a.device)
	if err != nil {
		return err
	}
	if a.remoteAddr, err = a.ls.keep(&a.memory, remote); err != nil {
		return err
	}
	return a.probe(alloc.BlockOf(remote))
}

func (a *nvlAttempt) probe(remote alloc.Block) error {
	return remote.WriteWord(abi.Probe, probeWord(a.ls.self.Rank))
}

func (a *nvlAttempt) checkProbe(context.Context) error {
	word, err := alloc.BlockOf(a.local).ReadWord(abi.Probe)
	if err == nil && word != probeWord(a.peer) {
		return errors.New("a store through the mapping did not arrive")
	}
	return err
}

// probeWord is what a rank writes to probe a path.
func probeWord(rank int) uint64 { return 0x1bc4a2<<32 | uint64(rank) }

// mapPeer maps the n bytes that a peer offers under key, as GPU memory for device unless that is nil.
func (ls *Links) mapPeer(ctx context.Context, peer int, key uint64, n int, device *gpu.Device) (*nvl.Segment, error) {
	segment, err := nvl.Map(ctx, ls.addresses[peer], ls.cfg.Mesh.Secret(), key, device)
	if err == nil && segment.Len() != n {
		return nil, errors.Join(fmt.Errorf("rank %d offers %d bytes, not %d", peer, segment.Len(), n), segment.Close())
	}
	return segment, err
}
