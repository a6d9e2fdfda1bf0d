package moe

import (
	"context"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/quick"
)

// ScaleGroup is how many consecutive values of a token share a scale in fp8.
//
//abigen:export
const ScaleGroup = 128

const (
	// A warp has a lane for each of a token's experts.
	maxTopK = 32
	// A block counts tokens in shared memory, with a counter for each warp and local expert.
	maxLocalExperts = 1024
)

// Config describes a layer. It is the same on all ranks.
type Config struct {
	// Experts counts those of all ranks. Rank r holds [Dispatcher.LocalExperts] of them in a row,
	// from r times that number on. A rank can hold up to 1024.
	Experts int
	// TopK is how many experts a token names, up to 32.
	TopK int
	// Hidden is how many values a token has: a multiple of 8, or with FP8 of [ScaleGroup].
	Hidden int
	// MaxTokens is the most tokens that a rank gives to one call. Each rank reserves room for about
	// 2*ranks*MaxTokens tokens, and with several hosts for 4*hosts*MaxTokens more.
	MaxTokens int
	// FP8 has dispatch send and deliver [ibchan.Float8E4M3] with scales. Combine always takes bfloat16.
	FP8 bool
	// Packed puts each expert's rows straight behind those of the one before, so that only their
	// total must fit. Otherwise each local expert has an equal share of the rows.
	Packed bool
	// Channel is the communicator's channel that carries the calls. Calls that are between
	// their send and their receive at the same time need different ones.
	Channel int
}

// Tokens is the input of a dispatch. Ranks may have different numbers of tokens, or none.
type Tokens struct {
	// Values is bfloat16 [tokens][Hidden], aligned to 16 bytes on a GPU.
	Values ibchan.Buffer
	// Experts is int32 [tokens][TopK]. An index of -1 names no expert.
	Experts ibchan.Buffer
	// Weights is float32 [tokens][TopK]. They travel with the tokens, for the combine to apply.
	Weights ibchan.Buffer
}

// Received is the output of a dispatch. It has a row for each time that a token names a local expert.
// An expert's rows are ordered by source rank, then by token, then by position among the token's experts.
// Rows that get no token are left as they were.
type Received struct {
	// Values is [local experts][capacity][Hidden] or, if Packed, [capacity][Hidden]. Its length
	// states the capacity, which is each rank's own choice. It is bfloat16, or with FP8 e4m3.
	Values ibchan.Buffer
	// Scales is empty without FP8. With it, it is float32 [rows][Hidden/ScaleGroup], and a value times its scale
	// is near the original. The scale is 1/448 of the group's largest magnitude, or of 1e-4 if that is more.
	Scales ibchan.Buffer
	// Counts is int32 [local experts], and gets each expert's number of rows.
	Counts ibchan.Buffer
}

// A Dispatcher dispatches tokens and combines results on one communicator. Layers of one shape can share it.
// A token crosses to each other host at most once, and one sum comes back from there.
type Dispatcher struct {
	*engine
	cfg    Config
	stream gpu.Stream
}

// New is a collective call. The communicator stays the caller's to close.
func New(ctx context.Context, comm *ibchan.Comm, cfg Config) (*Dispatcher, error) {
	if err := custom.Usable(ctx, comm, opNew); err != nil {
		return nil, err
	}
	s, err := cfg.shape(comm.Size())
	if err != nil {
		return nil, custom.Invalid(comm, opNew, err)
	}
	e, err := newEngine(ctx, comm, s, cfg.Channel, cfg)
	if err != nil {
		return nil, err
	}
	return &Dispatcher{e, cfg, custom.DefaultStream(comm)}, nil
}

// Validate says why New would refuse the configuration in a job of so many ranks. It does not know the job's channels.
func (cfg Config) Validate(ranks int) error {
	_, err := cfg.shape(max(ranks, 1))
	return err
}

func (cfg Config) shape(ranks int) (shape, error) {
	unit, valueBytes, scales := 8, 2*cfg.Hidden, 0
	if cfg.FP8 {
		unit, valueBytes, scales = ScaleGroup, cfg.Hidden, cfg.Hidden/ScaleGroup
	}
	switch {
	case cfg.Experts < 1 || cfg.Experts > maxLocalExperts*ranks:
		return shape{}, fmt.Errorf("there are %d experts; %d ranks can hold from 1 to %d", cfg.Experts, ranks, maxLocalExperts*ranks)
	case cfg.TopK < 1 || cfg.TopK > maxTopK:
		return shape{}, fmt.Errorf("TopK is %d; it must be from 1 to %d", cfg.TopK, maxTopK)
	case cfg.Hidden < 1 || cfg.Hidden > maxRowBytes/2 || cfg.Hidden%unit != 0:
		return shape{}, fmt.Errorf("the hidden size is %d; it must be a positive multiple of %d, up to %d", cfg.Hidden, unit, maxRowBytes/2)
	}
	s := shape{
		experts: uint32(cfg.Experts), localExperts: uint32(quick.CeilDiv(cfg.Experts, ranks)), topK: uint32(cfg.TopK),
		valueBytes: uint32(valueBytes), scales: uint32(scales), rowBytes: uint32(quick.RoundUp(valueBytes+4*scales, wordBytes)),
		resultBytes: uint32(2 * cfg.Hidden), packed: cfg.Packed,
	}
	return s.withRoom("MaxTokens", cfg.MaxTokens, ranks)
}

// On returns a dispatcher that enqueues its kernels on stream instead of the default stream, and
// shares all else with d. It makes no difference to host memory.
func (d *Dispatcher) On(stream gpu.Stream) *Dispatcher {
	c := d.clone()
	c.stream = stream
	return &c
}

// clone makes a nil dispatcher a zero one, whose calls are refused.
func (d *Dispatcher) clone() Dispatcher {
	if d == nil {
		return Dispatcher{}
	}
	return *d
}

// LocalExperts returns how many experts a rank holds: Experts over the ranks, rounded up. If
// that is not exact, the last ranks have room for experts that do not exist, whose counts are zero.
func (d *Dispatcher) LocalExperts() int {
	if d == nil || d.engine == nil {
		return 0
	}
	return int(d.localExperts)
}

// Dispatch copies each token of src to a row of dst for each expert that it names, on that expert's rank.
func (d *Dispatcher) Dispatch(ctx context.Context, dst Received, src Tokens) error {
	return d.run(ctx, call{kind: kindDispatch, halves: both, in: src, out: dst})
}

// DispatchSend is the first half of Dispatch. It waits for no other rank's call, and src is free once it has ended.
func (d *Dispatcher) DispatchSend(ctx context.Context, src Tokens) error {
	return d.run(ctx, call{kind: kindDispatch, halves: sending, in: src})
}

// DispatchRecv is the second half of Dispatch.
func (d *Dispatcher) DispatchRecv(ctx context.Context, dst Received) error {
	return d.run(ctx, call{kind: kindDispatch, halves: receiving, out: dst})
}

// Combine answers the latest dispatch. src has the experts' results as bfloat16, with the rows of that
// dispatch's output. dst, which is like its input Values, gets the weighted sum of each token's results, or
// zeros if the token named no expert. On a GPU both are aligned to 16 bytes.
//
// The order is fixed. Each rank adds weight times result in the order of the token's experts, each host adds
// its ranks in order, and the token's rank adds the hosts in order. Each of the three sums is kept in
// float32 and rounded once to bfloat16. So the bits depend on which ranks share a host, and not on the
// other tokens, the transport or the kind of memory.
func (d *Dispatcher) Combine(ctx context.Context, dst, src ibchan.Buffer) error {
	return d.run(ctx, call{kind: kindCombine, halves: both, in: Tokens{Values: src}, out: Received{Values: dst}})
}

// CombineSend is the first half of Combine, and src is free once it has ended. On one host it waits for no other
// rank. With several it waits for the others to make the call, since a host adds its results before it sends them.
func (d *Dispatcher) CombineSend(ctx context.Context, src ibchan.Buffer) error {
	return d.run(ctx, call{kind: kindCombine, halves: sending, in: Tokens{Values: src}})
}

// CombineRecv is the second half of Combine.
func (d *Dispatcher) CombineRecv(ctx context.Context, dst ibchan.Buffer) error {
	return d.run(ctx, call{kind: kindCombine, halves: receiving, out: Received{Values: dst}})
}

// Close frees the dispatcher's memory once its calls, kernels and graphs are done with it, and may be repeated.
// It involves no other rank. To close between a send and its receive fails the communicator.
func (d *Dispatcher) Close() error { return d.clone().close() }

func (d *Dispatcher) run(ctx context.Context, c call) error {
	if d == nil || d.engine == nil {
		return errNotMade
	}
	c.stream = d.stream
	return d.engine.run(ctx, &c, func() error {
		if c.kind == kindCombine {
			d.checkCombine(&c)
		} else {
			d.checkDispatch(&c)
		}
		return d.check.err
	})
}

func (d *Dispatcher) checkDispatch(c *call) {
	check, cfg := &d.check, &d.cfg
	if c.halves&sending != 0 {
		c.inRows = check.rows("src.Values", c.in.Values, ibchan.BFloat16, cfg.Hidden, cfg.MaxTokens)
		check.aligned("src.Values", c.in.Values)
		check.exactly("src.Experts", c.in.Experts, ibchan.Int32, c.inRows*cfg.TopK)
		check.exactly("src.Weights", c.in.Weights, ibchan.Float32, c.inRows*cfg.TopK)
	}
	if c.halves&receiving != 0 {
		typ := ibchan.BFloat16
		if cfg.FP8 {
			typ = ibchan.Float8E4M3
		}
		c.outRows = check.rows("dst.Values", c.out.Values, typ, cfg.Hidden, maxRows)
		if !cfg.Packed && c.outRows%d.LocalExperts() != 0 {
			check.refuse("dst.Values", "its %d rows do not divide among %d local experts", c.outRows, d.LocalExperts())
		}
		check.exactly("dst.Scales", c.out.Scales, ibchan.Float32, c.outRows*int(d.scales))
		check.exactly("dst.Counts", c.out.Counts, ibchan.Int32, d.LocalExperts())
		check.apart("dst.Scales", c.out.Scales, "dst.Values", c.out.Values)
		check.apart("dst.Counts", c.out.Counts, "dst.Values", c.out.Values)
		check.apart("dst.Counts", c.out.Counts, "dst.Scales", c.out.Scales)
	}
}

func (d *Dispatcher) checkCombine(c *call) {
	c.inRows = d.check.rows("src", c.in.Values, ibchan.BFloat16, d.cfg.Hidden, maxRows)
	d.check.aligned("src", c.in.Values)
	c.outRows = d.check.rows("dst", c.out.Values, ibchan.BFloat16, d.cfg.Hidden, d.cfg.MaxTokens)
	d.check.aligned("dst", c.out.Values)
}
