package bench

import (
	"context"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
)

// A shape is all that the calls of one measurement have in common.
type shape struct {
	typ     ibchan.DataType
	op      collectives.Op
	bytes   int // as printed
	inPlace bool
}

// A side is one library's way to make n calls back to back and wait for them.
// The first call uses the start of the buffers, and each later one moves on.
type side func(ctx context.Context, s shape, n int) (time.Duration, error)

// An entrant is a library, or a transport, that a sweep measures.
type entrant struct {
	work           workload
	timed, checked side
}

// A workload is what is measured, with its buffers.
type workload interface {
	// touch fills all the buffers, so that timed calls meet ordinary numbers on
	// pages that exist.
	touch(t ibchan.DataType) error
	// prepare sets the inputs of a first call, and its outputs to the sentinel.
	prepare(s shape, check int) error
	// verify counts that call's wrong elements.
	verify(s shape, check int) (int, error)
}

// An extent is the part of the buffers that calls move through.
type extent struct {
	bytes   int // the largest size, and more than 0
	unalign int
}

// padding is the most that shifting the buffers can take.
func (e extent) padding() int { return 8 * e.unalign }

// base returns the offset of the first call.
func (e extent) base(t ibchan.DataType) int { return e.unalign * t.Size() }

// steps returns how many calls fit side by side.
func (e extent) steps(s shape) int { return e.bytes / max(s.bytes, 1) }

// A blockwise workload is a reduce_scatter or an all_gather: one buffer has a
// block for every rank, and the other a single block.
type blockwise struct {
	extent
	mem         memory
	gather      bool
	rank, ranks int
	whole, part area
}

func (b *blockwise) alloc() (err error) {
	if b.whole, err = b.mem.alloc(b.bytes + b.padding()); err == nil {
		b.part, err = b.mem.alloc(b.bytes/b.ranks + b.padding())
	}
	return err
}

func (b *blockwise) areas(s shape, call int) (whole, part area) {
	step, block := call%b.steps(s), s.bytes/b.ranks
	whole = b.whole.slice(b.base(s.typ)+step*s.bytes, s.bytes)
	if s.inPlace {
		return whole, whole.slice(b.rank*block, block)
	}
	return whole, b.part.slice(b.base(s.typ)+step*block, block)
}

// side makes a side of a library's single call.
func (b *blockwise) side(call func(ctx context.Context, s shape, whole, part area) error) side {
	return func(ctx context.Context, s shape, n int) (time.Duration, error) {
		return b.mem.time(ctx, func() error {
			for i := range n {
				whole, part := b.areas(s, i)
				if err := call(ctx, s, whole, part); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

func (b *blockwise) ours(group *collectives.Group) side {
	return b.side(func(ctx context.Context, s shape, whole, part area) error {
		if b.gather {
			return group.AllGather(ctx, whole.buffer(s.typ), part.buffer(s.typ))
		}
		return group.ReduceScatter(ctx, part.buffer(s.typ), whole.buffer(s.typ), s.op)
	})
}

func (b *blockwise) touch(t ibchan.DataType) error {
	whole, part := b.areas(shape{typ: t, bytes: b.bytes}, 0)
	if err := b.mem.fill(whole, input, 0); err != nil {
		return err
	}
	return b.mem.fill(part, input, 0)
}

func (b *blockwise) prepare(s shape, check int) error {
	whole, part := b.areas(s, 0)
	inWhole, inPart := input, sentinel
	if b.gather {
		inWhole, inPart = sentinel, input
	}
	block := s.bytes / b.ranks
	for r := range b.ranks {
		if err := b.mem.fill(whole.slice(r*block, block), inWhole, phase(s.bytes, check, r)); err != nil {
			return err
		}
	}
	if s.inPlace && !b.gather {
		return nil // The output is a block of the input.
	}
	return b.mem.fill(part, inPart, phase(s.bytes, check, b.rank))
}

func (b *blockwise) verify(s shape, check int) (wrong int, err error) {
	whole, part := b.areas(s, 0)
	if !b.gather {
		return b.mem.compare(part, phase(s.bytes, check, b.rank))
	}
	block := s.bytes / b.ranks
	for r := range b.ranks {
		n, err := b.mem.compare(whole.slice(r*block, block), phase(s.bytes, check, r))
		if err != nil {
			return 0, err
		}
		wrong += n
	}
	return wrong, nil
}
