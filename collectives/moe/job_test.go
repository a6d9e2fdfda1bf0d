package moe_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var (
	// Experts do not divide among 3 or 5 ranks, and a warp's tokens end inside a batch.
	small = moe.Config{Experts: 16, TopK: 3, Hidden: 24, MaxTokens: 37}
	// bothMemories has a path of each kind of memory, and betweenHosts has one with a network too.
	bothMemories = []ranktest.Path{ranktest.HostNVL, ranktest.GPUNVL}
	betweenHosts = []ranktest.Path{ranktest.HostTCP.Mixed(), ranktest.GPUTCP.Mixed()}
)

// A job is some ranks of this process, each with memory for its buffers.
type job struct {
	t      *testing.T
	ranks  []ranktest.Rank
	hosts  []int
	arenas []ranktest.Arena
}

// start takes each rank's host. With none, there are four ranks on the path's own hosts.
func start(t *testing.T, path ranktest.Path, hosts ...int) *job {
	t.Helper()
	spec := ranktest.Job{Path: path, Ranks: cmp.Or(len(hosts), 4)}
	spec.Config.Geometry = ibchan.Geometry{Channels: 2, ChannelBytes: 4 << 10, QueueDepth: 8}
	if hosts != nil && slices.Max(hosts) > 0 {
		spec.Config.HostOf = func(rank int) string { return strconv.Itoa(hosts[rank]) }
	}
	j := startOn(t, ranktest.Start(t, spec))
	if hosts != nil {
		require.Equal(t, hosts, j.hosts)
	}
	return j
}

func startOn(t *testing.T, ranks []ranktest.Rank) *job {
	j := &job{t: t, ranks: ranks, hosts: ranks[0].Topology().Hosts}
	j.reserve(2 << 20)
	return j
}

func (j *job) reserve(bytes int) {
	j.arenas = nil
	for _, r := range j.ranks {
		j.arenas = append(j.arenas, r.NewArena(j.t, bytes))
	}
}

// try calls f on all ranks at once, and waits for their kernels.
func (j *job) try(f func(ctx context.Context, rank int) error) []error {
	return ranktest.All(j.ranks, func(r ranktest.Rank) error {
		return cmp.Or(f(j.t.Context(), r.Rank()), r.Wait(j.t.Context()))
	})
}

func (j *job) all(f func(ctx context.Context, rank int) error) {
	j.t.Helper()
	require.NoError(j.t, errors.Join(j.try(f)...))
}

// An exchanger is a Dispatcher or an AllToAll.
type exchanger[T any] interface {
	On(gpu.Stream) T
	Close() error
}

// open makes one on each rank, which lasts until the test ends.
func open[T exchanger[T], Config any](j *job, cfg Config, construct func(context.Context, *ibchan.Comm, Config) (T, error)) []T {
	j.t.Helper()
	all := make([]T, len(j.ranks))
	j.all(func(ctx context.Context, rank int) error {
		made, err := construct(ctx, j.ranks[rank].Comm, cfg)
		all[rank] = made.On(j.ranks[rank].Stream)
		return err
	})
	j.t.Cleanup(func() {
		for _, made := range all {
			require.NoError(j.t, made.Close())
		}
	})
	return all
}

func (j *job) dispatchers(cfg moe.Config) []*moe.Dispatcher     { return open(j, cfg, moe.New) }
func (j *job) allToAlls(cfg moe.AllToAllConfig) []*moe.AllToAll { return open(j, cfg, moe.NewAllToAll) }

// A sheet lays out a rank's buffers with guards between them, and knows all that its memory must hold after the calls.
type sheet struct {
	arena       ranktest.Arena
	offset      int
	before, end []byte
}

// output returns a buffer that starts as sentinels, and must come to hold want.
func (s *sheet) output(t ibchan.DataType, want []byte) ibchan.Buffer {
	return s.add(t, ranktest.Sentinels(len(want)), want)
}

func (s *sheet) input(t ibchan.DataType, data []byte) ibchan.Buffer { return s.add(t, data, data) }

func (s *sheet) add(t ibchan.DataType, before, after []byte) ibchan.Buffer {
	b, guard := s.arena.Buffer(s.offset+len(s.before), len(before), t), ranktest.Sentinels(64-len(before)%16)
	s.before, s.end = slices.Concat(s.before, before, guard), slices.Concat(s.end, after, guard)
	return b
}

func (s *sheet) write() { s.arena.Write(s.offset, s.before) }

func (s *sheet) read() []byte { return s.arena.Read(s.offset, len(s.before)) }

// buffers are those of a rank's dispatch and combine.
type buffers struct {
	sheet
	tokens            moe.Tokens
	received          moe.Received
	results, combined ibchan.Buffer
}

// buffers writes a layer's inputs at an offset of the arenas. Each output has the rows that it needs, and spare more.
func (j *job) buffers(l *layer, offset int, spare func(rank int) int) (all []*buffers) {
	for rank, in := range l.batches {
		b, out := &buffers{sheet: sheet{arena: j.arenas[rank], offset: offset}}, l.output(rank, spare(rank))
		b.tokens = moe.Tokens{
			Values:  b.input(ibchan.BFloat16, in.values),
			Experts: b.input(ibchan.Int32, oracle.Encode(oracle.Int32, in.experts...)),
			Weights: b.input(ibchan.Float32, oracle.Encode(oracle.Float32, in.weights...)),
		}
		values, scales := l.received(out)
		typ := ibchan.BFloat16
		if l.FP8 {
			typ = ibchan.Float8E4M3
		}
		b.received = moe.Received{
			Values: b.output(typ, values), Scales: b.output(ibchan.Float32, scales),
			Counts: b.output(ibchan.Int32, oracle.Encode(oracle.Int32, out.counts...)),
		}
		b.results, b.combined = b.input(ibchan.BFloat16, l.results(out)), b.output(ibchan.BFloat16, l.combined(rank))
		b.write()
		all = append(all, b)
	}
	return all
}

// oddRanksHaveMore leaves the even ranks exactly the room that they need.
func oddRanksHaveMore(rank int) int { return rank % 2 * 3 }

func (b *buffers) whole(ctx context.Context, d *moe.Dispatcher) error {
	return cmp.Or(d.Dispatch(ctx, b.received, b.tokens), d.Combine(ctx, b.combined, b.results))
}

func (b *buffers) inHalves(ctx context.Context, d *moe.Dispatcher) error {
	return cmp.Or(d.DispatchSend(ctx, b.tokens), d.DispatchRecv(ctx, b.received), d.CombineSend(ctx, b.results), d.CombineRecv(ctx, b.combined))
}

func (j *job) verify(all []*buffers, what string) {
	j.t.Helper()
	for rank, b := range all {
		outputs := fmt.Sprintf("%s, rank %d, with %d bytes of tokens, %d received and %d combined", what, rank, b.tokens.Values.Len(), b.received.Values.Len(), b.combined.Len())
		ranktest.RequireBytes(j.t, b.end, b.read(), outputs)
	}
}

// run dispatches and combines a layer, and checks every byte. Odd seeds have half of the ranks make the calls in halves.
func (j *job) run(ds []*moe.Dispatcher, cfg moe.Config, route router, seed uint64) *layer {
	j.t.Helper()
	l := newLayer(cfg, j.hosts, route, seed)
	all := j.buffers(l, 0, oddRanksHaveMore)
	j.all(func(ctx context.Context, rank int) error {
		if seed%2 == 1 && rank%2 == 0 {
			return all[rank].inHalves(ctx, ds[rank])
		}
		return all[rank].whole(ctx, ds[rank])
	})
	j.verify(all, fmt.Sprintf("%+v, seed %d", cfg, seed))
	return l
}
