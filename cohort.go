package ibchan

import (
	"fmt"

	"github.com/ibchan/ibchan/device"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cuda"
)

type launchShape struct {
	kernel               *gpu.Kernel
	threads, sharedBytes int
}

// admit refuses a launch whose blocks might not all get to run, since blocks that hold the
// GPU may be waiting for them.
func (k *kernels) admit(kernel *gpu.Kernel, l *gpu.Launch) error {
	resident, err := k.residentBlocks(launchShape{kernel, l.Threads, l.SharedBytes})
	if err != nil {
		return err
	}
	ranks, all := k.share.ranks, k.c.device.Multiprocessors()
	if l.Blocks < 1 || l.Blocks > resident/ranks {
		return fmt.Errorf("%d blocks for each of %d ranks cannot run at once on a GPU that holds %d; use fewer channels", l.Blocks, ranks, resident)
	}
	each := resident / all
	need := (l.Blocks*ranks + each - 1) / each
	// An early launch may be a cluster, which needs room within one part of the GPU.
	room := all
	if l.Early || l.Prompt {
		room = all / 2
	}
	taken := k.takenByOthers(l.Stream.Handle(), room-need)
	if need+taken > all {
		return fmt.Errorf("%d blocks for each of %d ranks cannot run at once on a GPU that holds %d, while the kernels and graphs of other communicators may take %d; "+
			"wait for those, or use fewer channels", l.Blocks, ranks, resident, taken*each)
	}
	if need+taken > room {
		l.Early, l.Prompt = false, false
	}
	k.widest.Store(max(k.widest.Load(), int64(need)))
	return nil
}

// residentBlocks asks about a kernel only at the first launch of each shape.
func (k *kernels) residentBlocks(shape launchShape) (resident int, err error) {
	resident, ok := k.resident[shape]
	if ok {
		return resident, nil
	}
	kernel := (*cuda.Kernel)(shape.kernel)
	if v := kernel.Module().APIVersion(); v != 0 && v != device.Version {
		return 0, fmt.Errorf("kernel %q was built for version %d of the device API, and this library has version %d; "+
			"build it again with this library's headers", kernel.Name(), v, device.Version)
	}
	if resident, err = kernel.Resident(shape.threads, shape.sharedBytes); err == nil {
		k.resident[shape] = resident
	}
	return resident, err
}

// takenByOthers counts the multiprocessors that this rank's other communicators may hold beside
// a launch in stream. It asks the driver which are running only if all together take over spare.
func (k *kernels) takenByOthers(stream gpu.StreamHandle, spare int) int {
	count := func(counts func(*kernels) bool) (taken int) {
		launches.find(func(other *kernels) bool {
			if last := other.stream.Load(); last != nil && *last != stream && k.competesWith(other) && counts(other) {
				taken += int(other.widest.Load())
			}
			return false
		})
		return taken
	}
	if most := count(func(*kernels) bool { return true }); most <= spare {
		return most
	}
	return count(func(other *kernels) bool { return other.done.Graphs() > 0 || other.running() })
}

// competesWith leaves out the other ranks of this process, for which each launch has counted already.
func (k *kernels) competesWith(other *kernels) bool {
	crowded := k.share.inProcess && other.share.inProcess
	return other != k && other.c.device == k.c.device && (!crowded || other.c.seat.rank == k.c.seat.rank)
}
