package transfer

import (
	"context"
	"errors"
	"sync"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cuda"
)

// A streamHold is a kernel that keeps a stream's later work from starting.
type streamHold struct {
	memory *cuda.Private
	// chain tells the frees that wait for all kernels of this one. They would hold up the copies that it waits for.
	chain *cuda.Event
	// stopWatching undoes the release at the endpoint's Close.
	stopWatching func() bool
	once         sync.Once
}

func (e *Endpoint) holdStream(stream gpu.Stream) (_ *streamHold, err error) {
	if stream.Device() != e.cfg.GPU {
		return nil, invalid("the stream in Pages.Before is not on the endpoint's GPU")
	}
	h, device := new(streamHold), (*cuda.Device)(e.cfg.GPU)
	if h.memory, err = device.AllocPrivatePinned(abi.SizeOf[gpuHold]()); err != nil {
		return nil, err
	}
	if h.chain, err = device.NewEvent(); err != nil {
		return nil, errors.Join(err, h.memory.Close())
	}
	at := abi.Addr(h.memory.Host)
	h.chain.BeginLaunch()
	err = e.kernels.holdStream.Launch(cuda.Launch{Blocks: 1, Threads: 1, Stream: cuda.Stream(stream), Chain: h.chain}, gpu.Arg(&at))
	h.chain.EndLaunch()
	if err != nil {
		h.endKernel()
		return nil, err
	}
	h.stopWatching = context.AfterFunc(e.alive, h.endKernel)
	return h, nil
}

func (h *streamHold) words() *gpuHold { return abi.At[gpuHold](abi.Addr(h.memory.Host)) }

// release lets the stream go on. It may be repeated, and h may be nil.
func (h *streamHold) release() {
	if h != nil {
		h.stopWatching()
		h.endKernel()
	}
}

func (h *streamHold) endKernel() {
	h.once.Do(func() {
		abi.Atomic(&h.words().released).Store(1)
		cuda.Poll(func() bool {
			if h.chain.Running() {
				return false
			}
			_ = h.memory.Close() // It only becomes a spare.
			closeSoon(h.chain)
			return true
		})
	})
}

// closeSoon does not wait for the driver, which destroys no event while another thread frees memory or loads a module.
// That thread may be waiting for a stream that only the caller's next request can release.
func closeSoon(e *cuda.Event) {
	go e.Close() //nolint:errcheck // Nothing depends on its end.
}
