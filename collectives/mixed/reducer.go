package mixed

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
)

// Config describes a [Reducer]. All ranks give the same.
type Config struct {
	// MaxBlocks, if above 0, limits the blocks of a kernel. By default a long call has one for each channel.
	MaxBlocks int
}

// A Reducer makes mixed-precision calls on one communicator, which stays the caller's to close.
//
// It and its copies make one call at a time, and treat buffers as a [collectives.Group] does. Its calls use the
// same rings as the caller's own senders and receivers, so messages on those must have been received first.
type Reducer struct {
	*engine
	stream gpu.Stream
}

// An engine is what a reducer shares with its copies.
type engine struct {
	comm *ibchan.Comm
	// turn guards the rest.
	turn sync.Mutex
	held ibchan.Hold
	call call
	// executor is nil once the reducer is closed.
	executor executor
}

// An executor runs a rank's schedule, on host memory or on a GPU.
type executor interface {
	run(ctx context.Context, c *call, stream gpu.Stream) error
}

// New returns a reducer on comm, and links the peers that it needs. Every rank calls it. For GPU memory it loads a
// kernel, which can wait for running ones: ranks that share a process should all call it before any starts a collective.
func New(ctx context.Context, comm *ibchan.Comm, cfg Config) (*Reducer, error) {
	const op = "mixed reducer"
	if err := custom.Usable(ctx, comm, op); err != nil {
		return nil, err
	}
	e := &engine{comm: comm}
	switch slot := comm.Geometry().SlotBytes(); {
	case cfg.MaxBlocks < 0:
		return nil, custom.Invalid(comm, op, fmt.Errorf("MaxBlocks is %d", cfg.MaxBlocks))
	case slot < octet*float32Bytes:
		return nil, custom.Invalid(comm, op, fmt.Errorf("it needs slots of %d bytes or more, not %d", octet*float32Bytes, slot))
	}
	s := newSchedule(comm.Rank(), comm.Topology().Hosts, comm.Rails(), comm.Geometry().Depth)
	err := comm.Prepare(ctx, s.peers()...)
	if err != nil {
		return nil, err
	}
	if comm.Device() == nil {
		e.executor, err = newHostExecutor(comm, s)
	} else {
		e.executor, err = newGPUExecutor(comm, s, cfg)
	}
	if err != nil {
		return nil, custom.Fail(comm, fmt.Errorf("%s: %w", op, err))
	}
	return &Reducer{e, custom.DefaultStream(comm)}, nil
}

// On returns a reducer that enqueues its kernels on stream instead of the default stream. It makes no
// difference to host memory.
func (r *Reducer) On(stream gpu.Stream) *Reducer {
	c := Reducer{stream: stream}
	if r != nil {
		c.engine = r.engine
	}
	return &c
}

// Close makes later calls on r and its copies return [ibchan.ErrClosed]. It waits for a call that is running on host
// memory. Kernels and graphs are not affected: their table of steps is freed with the communicator.
func (r *Reducer) Close() error {
	if r != nil && r.engine != nil {
		r.turn.Lock()
		defer r.turn.Unlock()
		r.executor = nil
	}
	return nil
}

// ReduceScatter adds all ranks' src, element by element, and leaves the rank'th part of the result in dst. src has
// Size times as many elements as dst. In place, src is float32, and dst is that part of it. op is Sum or Avg.
func (r *Reducer) ReduceScatter(ctx context.Context, dst, src ibchan.Buffer, op collectives.Op, rounding Rounding) error {
	return r.run(ctx, &call{collective: plan.ReduceScatter, dst: dst, src: src, op: op, rounding: rounding})
}

// AllReduce adds all ranks' src, element by element, into every rank's dst. In place, they are the same. op is Sum or Avg.
//
// The ranks own the result in turn, in shards of the least multiple of 8 elements that covers it.
func (r *Reducer) AllReduce(ctx context.Context, dst, src ibchan.Buffer, op collectives.Op, rounding Rounding) error {
	return r.run(ctx, &call{collective: plan.AllReduce, dst: dst, src: src, op: op, rounding: rounding})
}

func (r *Reducer) run(ctx context.Context, c *call) error {
	if r == nil || r.engine == nil {
		return fmt.Errorf("%w: the reducer did not come from New", ibchan.ErrInvalid)
	}
	op := string(c.collective)
	if err := custom.Usable(ctx, r.comm, op); err != nil {
		return err
	}
	switch {
	case r.comm.Device() != nil:
		r.turn.Lock() // Calls only enqueue, so none holds up the next for long.
	case !r.turn.TryLock():
		return custom.Invalid(r.comm, op, errors.New("another collective is running on this communicator"))
	}
	defer r.leave()
	if r.executor == nil {
		return custom.Error(r.comm, op, ibchan.ErrClosed)
	}
	if err := c.check(r.comm, &r.held); err != nil {
		return custom.Invalid(r.comm, op, err)
	}
	r.call = *c // The caller's copy would escape to the heap.
	return r.executor.run(ctx, &r.call, r.stream)
}

func (e *engine) leave() {
	e.call = call{}
	e.held.Release()
	e.turn.Unlock()
}
