package moe

import (
	"context"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
)

// AllToAllConfig describes an [AllToAll]. It is the same on all ranks.
type AllToAllConfig struct {
	// RowBytes is the size of a row, which is the unit of all counts. A warp moves a row, so rows of
	// a few KiB are the fastest.
	RowBytes int
	// MaxRows is the most rows that the source of a call has.
	MaxRows int
	// Channel is as in [Config].
	Channel int
}

// An AllToAll sends each rank a number of rows that only the sender knows, and only in the communicator's
// memory. It is a dispatch in which every rank is one expert.
type AllToAll struct {
	*engine
	stream gpu.Stream
}

// NewAllToAll is a collective call. The communicator stays the caller's to close.
func NewAllToAll(ctx context.Context, comm *ibchan.Comm, cfg AllToAllConfig) (*AllToAll, error) {
	if err := custom.Usable(ctx, comm, opNew); err != nil {
		return nil, err
	}
	if cfg.RowBytes < 1 || cfg.RowBytes > maxRowBytes {
		return nil, custom.Invalid(comm, opNew, fmt.Errorf("RowBytes is %d; it must be from 1 to %d", cfg.RowBytes, maxRowBytes))
	}
	row := uint32(cfg.RowBytes)
	s := shape{experts: uint32(comm.Size()), localExperts: 1, topK: 1, valueBytes: row, rowBytes: row, packed: true}
	s, err := s.withRoom("MaxRows", cfg.MaxRows, comm.Size())
	if err != nil {
		return nil, custom.Invalid(comm, opNew, err)
	}
	e, err := newEngine(ctx, comm, s, cfg.Channel, cfg)
	if err != nil {
		return nil, err
	}
	return &AllToAll{e, custom.DefaultStream(comm)}, nil
}

// On is like [Dispatcher.On].
func (a *AllToAll) On(stream gpu.Stream) *AllToAll {
	c := a.clone()
	c.stream = stream
	return &c
}

func (a *AllToAll) clone() AllToAll {
	if a == nil {
		return AllToAll{}
	}
	return *a
}

// Run sends the first sendCounts[0] rows of src to rank 0, the next sendCounts[1] to rank 1, and so on. It fills dst from
// its start with the rows that this rank gets, by source rank, and recvCounts with how many came from each.
//
// The counts are int32, one for each rank. src and dst hold whole rows of any type, and may have more than are used.
// The length of dst is the receiver's capacity. Inputs may overlap outputs.
func (a *AllToAll) Run(ctx context.Context, dst, recvCounts, src, sendCounts ibchan.Buffer) error {
	return a.run(ctx, call{halves: both, in: Tokens{Values: src}, sendCounts: sendCounts, out: Received{Values: dst, Counts: recvCounts}})
}

// Send is the first half of Run. It waits for no other rank's call, and its buffers are free once it has ended.
func (a *AllToAll) Send(ctx context.Context, src, sendCounts ibchan.Buffer) error {
	return a.run(ctx, call{halves: sending, in: Tokens{Values: src}, sendCounts: sendCounts})
}

// Recv is the second half of Run.
func (a *AllToAll) Recv(ctx context.Context, dst, recvCounts ibchan.Buffer) error {
	return a.run(ctx, call{halves: receiving, out: Received{Values: dst, Counts: recvCounts}})
}

// Close is like [Dispatcher.Close].
func (a *AllToAll) Close() error { return a.clone().close() }

func (a *AllToAll) run(ctx context.Context, c call) error {
	if a == nil || a.engine == nil {
		return errNotMade
	}
	c.kind, c.stream = kindAllToAll, a.stream
	return a.engine.run(ctx, &c, func() error {
		if c.halves&sending != 0 {
			c.inRows = a.check.rowsOfBytes("src", c.in.Values, int(a.rowBytes), int(a.maxTokens))
			a.check.exactly("sendCounts", c.sendCounts, ibchan.Int32, a.comm.Size())
		}
		if c.halves&receiving != 0 {
			c.outRows = a.check.rowsOfBytes("dst", c.out.Values, int(a.rowBytes), maxRows)
			a.check.exactly("recvCounts", c.out.Counts, ibchan.Int32, a.comm.Size())
			a.check.apart("recvCounts", c.out.Counts, "dst", c.out.Values)
		}
		return a.check.err
	})
}
