package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/nvl"
)

// Two GPUs of one host that cannot map each other, or should not, keep their rings in host memory that both map. Their
// kernels use those rings as they use any mapped peer's. But such a job is not Topology.Mapped, which keeps it from the
// kernels that reach into peers' GPU memory.

// gpuPaths is what a rank knows of its job's nvl links between GPUs.
type gpuPaths struct {
	own struct{ hostRings, noAccess, mnnvl atomic.Bool }
	// byMNNVL is by peer.
	byMNNVL []bool
	// job covers the links that Connect made, on all ranks. It is valid once settled is set.
	job     gpuPathKinds
	settled bool
}

// gpuPathKinds says which kinds of link there are, beside plain peer access.
type gpuPathKinds struct {
	// HostRings says that some pair has its rings in host memory, and NoAccess that some such pair must not or cannot
	// map GPU memory even for a window. Windows are then in host memory too.
	HostRings, NoAccess bool
	// MNNVL says that some pair is on different machines.
	MNNVL bool
}

// A peerVerdict is one end's opinion of peer access between a pair.
type peerVerdict struct {
	// Against is why it should not carry the rings. OnlySlow says that it is allowed, and can serve windows.
	Against  string
	OnlySlow bool
	// NoHostMemory is the setting that rules out the alternative.
	NoHostMemory string
}

// judgePeerAccess leaves it to the attempt to find that there is no access at all.
func (ls *Links) judgePeerAccess(peer int) peerVerdict {
	own, settings := ls.cfg.Device, ls.cfg.GPUSettings
	v := peerVerdict{NoHostMemory: settings.NoHostMemory}
	if settings.Peer.Off() {
		v.Against = fmt.Sprintf("%s turns it off on rank %d", settings.Peer.Setting, ls.self.Rank)
		return v
	}
	// Of a GPU that is hidden from this process, CUDA does not say whether NVLink reaches it.
	theirs := ls.visibleGPU(peer)
	if theirs == nil || theirs == own {
		return v
	}
	if can, _ := own.CanAccess(theirs); !can || (*cuda.Device)(own).MayHaveNVLink((*cuda.Device)(theirs)) {
		return v
	}
	if err := ls.cfg.Sysfs.CheckPeers(settings.Peer, own.PCIAddress(), theirs.PCIAddress(), ls.countLocalGPUs()); err != nil {
		v.Against = fmt.Sprintf("from GPU %d to GPU %d %v", own.Ordinal(), theirs.Ordinal(), err)
		v.OnlySlow = settings.Peer.Setting == ""
	}
	return v
}

// visibleGPU returns a rank's GPU, or nil if that is hidden from this process.
func (ls *Links) visibleGPU(rank int) *gpu.Device {
	visible, _ := gpu.Devices()
	if i := slices.IndexFunc(visible, func(d *gpu.Device) bool { return d.UUID() == ls.cfg.GPUs[rank] }); i >= 0 {
		return visible[i]
	}
	return nil
}

// countLocalGPUs returns how many of this machine's GPUs the communicator uses.
func (ls *Links) countLocalGPUs() int {
	local := make(map[gpu.UUID]bool)
	for rank, m := range ls.cfg.Roster {
		if m.Machine == ls.cfg.Roster[ls.self.Rank].Machine {
			local[ls.cfg.GPUs[rank]] = true
		}
	}
	return len(local)
}

// linkGPUs links two GPUs of one host, by peer access or else through host memory.
func (a *nvlAttempt) linkGPUs(ctx context.Context) error {
	ls, paths := a.ls, &a.ls.gpuPaths
	mine := ls.judgePeerAccess(a.peer)
	theirs, err := swap(ctx, ls.cfg.Mesh, a.peer, mine, nil)
	if err != nil {
		return err
	}
	v := mine
	if theirs.Against != "" && (mine.Against == "" || mine.OnlySlow && !theirs.OnlySlow) {
		v = theirs
	}
	if v.Against == "" {
		// A GPU that is out of memory is no reason for a slower path.
		if err := a.steps(ctx, a.offer); err != nil {
			return err
		}
		if err = a.steps(ctx, a.mapAndProbe, a.checkProbe); !isRefused(err) {
			return err
		}
		v.Against = err.Error()
		if err := a.discard(); err != nil {
			return err
		}
	}
	// Once Connect has settled that windows are in GPU memory, only a NIC can take puts between such a pair.
	if mine.NoHostMemory+theirs.NoHostMemory != "" || paths.settled && !paths.job.NoAccess && !v.OnlySlow {
		return refusedError{errors.New(v.Against)}
	}
	a.device, a.shape.LL, a.noPeerAccess = nil, false, v.Against
	if err := a.steps(ctx, a.offer, a.mapAndProbe, a.checkProbe); err != nil {
		return fmt.Errorf("%s, and through host memory: %w", v.Against, err)
	}
	paths.own.hostRings.Store(true)
	if !v.OnlySlow {
		paths.own.noAccess.Store(true)
	}
	return nil
}

// settleGPUPaths corrects the topology for the links that map no GPU memory. All ranks call it.
func (ls *Links) settleGPUPaths(ctx context.Context) error {
	paths := &ls.gpuPaths
	if ls.cfg.Device == nil {
		return nil
	}
	all, err := Gather(ctx, ls.cfg.Mesh, gpuPathKinds{paths.own.hostRings.Load(), paths.own.noAccess.Load(), paths.own.mnnvl.Load()})
	for _, kinds := range all {
		paths.job = gpuPathKinds{paths.job.HostRings || kinds.HostRings, paths.job.NoAccess || kinds.NoAccess, paths.job.MNNVL || kinds.MNNVL}
	}
	paths.settled = true
	if paths.job.HostRings {
		ls.topology.Mapped, ls.hostsMapped = false, false
	}
	if paths.job.MNNVL {
		// A program's own allocations are offered on Unix sockets, and seldom have fabric handles.
		ls.buffers.local, ls.buffers.graph = false, false
	}
	return err
}

// keep gives a segment to owner, and returns the address at which the owners of channels see it. For kernels, host
// memory is pinned first.
func (ls *Links) keep(owner *alloc.Closers, s *nvl.Segment) (addr uint64, _ error) {
	if ls.cfg.Device == nil || s.Bytes() == nil {
		owner.Add(s)
		return alloc.BlockOf(s).Addr(), nil
	}
	mapping, err := (*cuda.Device)(ls.cfg.Device).MapHost(s.Bytes())
	if err != nil {
		return 0, errors.Join(err, s.Close())
	}
	owner.Add(pinnedSegment{s, mapping})
	return uint64(mapping.Ptr()), nil
}

type pinnedSegment struct {
	segment *nvl.Segment
	mapping *cuda.Mapping
}

// Close leaves the work for later, since unpinning waits for all kernels of the process.
func (p pinnedSegment) Close() error {
	cuda.WhenIdle(func() error { return errors.Join(p.mapping.Close(), p.segment.Close()) })
	return nil
}
