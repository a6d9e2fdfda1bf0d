package ibchan

import (
	"context"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/transport"
)

// A Registration is GPU memory that peers may read and write in place: see [Comm.RegisterBuffer].
type Registration struct{ own *transport.Registration }

// RegisterBuffer lets long collective calls skip staging for buffers inside span, which may be any part of memory from
// [gpu.Device.Alloc], cudaMalloc or CUDA's virtual memory calls. It is a local call, and a cheap one: peers map
// the memory at the first call that can use it. A call is zero-copy only if every rank's buffers qualify.
//
// It succeeds and does nothing if the job is not one of up to 8 GPUs that all map each other, if CUDA cannot
// share the memory, or if NCCL_LOCAL_REGISTER is 0. Close the registration before freeing the memory.
//
// After a failure, peers' kernels may write a call's output until they end, and neither Close nor Abort can stop them. Reuse
// it once every rank that still runs has waited for its streams and then met the others, as in [Comm.Shrink].
func (c *Comm) RegisterBuffer(span gpu.Span) (*Registration, error) {
	const op = "register buffer"
	if c.device == nil {
		return &Registration{}, nil
	}
	if span.Device != c.device {
		return nil, c.invalid(op, "the memory is not of this rank's GPU, %v", c.device)
	}
	if err := c.device.Check(span.Ptr, span.Len); err != nil {
		return nil, c.invalid(op, "%w", err)
	}
	return &Registration{c.links.Register(span)}, nil
}

// Close ends the registration, as closing its communicator does, and may be repeated. Peers unmap the memory once the
// kernels that used it have ended and the graphs that captured those are destroyed. If the communicator has no kernel
// running, Close waits up to 250 ms for that, since freeing the memory returns it only when peers have unmapped it.
func (r *Registration) Close() error {
	if r != nil {
		r.own.Close()
	}
	return nil
}

// peerAddresses is [private.Comm.PeerAddresses].
func (c *Comm) peerAddresses(ctx context.Context, span gpu.Span, stream gpu.Stream, held private.Hold, addrs *[abi.LLRanks]uint64) (bool, error) {
	h := held.(*Hold)
	h.begin(c)
	m, ok := c.links.PeerAddresses(ctx, span, stream, addrs)
	if m != nil {
		h.mappings = append(h.mappings, m)
	}
	if err := c.word.Err(); err != nil {
		return false, err
	}
	return ok, nil
}
