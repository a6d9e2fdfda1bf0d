package moe_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func (j *job) requireFailure(kind error, cause string) {
	j.t.Helper()
	for _, r := range j.ranks {
		ranktest.RequireError(j.t, r.Failure(j.t), kind, cause)
	}
}

func TestIndexOutOfRange(t *testing.T) {
	ranktest.Each(t, slices.Concat(bothMemories, betweenHosts), func(t *testing.T, path ranktest.Path) {
		for _, expert := range []int{small.Experts, -2, -1 << 31} {
			j := start(t, path)
			ds := j.dispatchers(small)
			all := j.buffers(newLayer(small, j.hosts, uniform, 1), 0, oddRanksHaveMore)
			// The indexes follow the values and a guard.
			copy(all[1].before[all[1].tokens.Values.Len()+64+4*(35*small.TopK+1):], oracle.Encode(oracle.Int32, float64(expert)))
			all[1].write()
			errs := j.try(func(ctx context.Context, rank int) error { return all[rank].whole(ctx, ds[rank]) })
			j.requireFailure(ibchan.ErrAborted, fmt.Sprintf("token 35 names expert %d, and there are 16", expert))
			for rank, b := range all {
				require.ErrorIs(t, errs[rank], ibchan.ErrAborted)
				ranktest.RequireBytes(t, b.before, b.read(), fmt.Sprint("rank ", rank))
			}
		}
	})
}

func TestOutputTooSmall(t *testing.T) {
	ranktest.Each(t, bothMemories, func(t *testing.T, path ranktest.Path) {
		for cause, packed := range map[string]bool{
			"expert 15 gets 444 rows, and dst has room for 443": false,
			"rank 3 gets 444 rows, and dst has room for 443":    true,
		} {
			j, cfg, fewer := start(t, path), small, 4
			if cfg.Packed = packed; packed {
				fewer = 1
			}
			ds := j.dispatchers(cfg)
			all := j.buffers(newLayer(cfg, j.hosts, toOneExpert, 1), 0, func(int) int { return 0 })
			values := &all[3].received.Values
			*values = values.Slice(0, values.Len()/2-fewer*cfg.Hidden)
			errs := j.try(func(ctx context.Context, rank int) error {
				return ds[rank].Dispatch(ctx, all[rank].received, all[rank].tokens)
			})
			require.ErrorIs(t, errs[3], ibchan.ErrAborted)
			j.requireFailure(ibchan.ErrAborted, cause)
			ranktest.RequireBytes(t, all[3].before, all[3].read(), cause)
		}
	})
}

func TestCombineOfAnotherSize(t *testing.T) {
	ranktest.Each(t, bothMemories, func(t *testing.T, path ranktest.Path) {
		for cause, shorten := range map[string]func(*buffers){
			"src has 1 rows, and the latest dispatch had room for 888": func(b *buffers) { b.results = b.results.Slice(0, small.Hidden) },
			"dst has 1 rows, and the latest dispatch had 37 tokens":    func(b *buffers) { b.combined = b.combined.Slice(0, small.Hidden) },
		} {
			j, cfg := start(t, path, make([]int, 8)...), small
			cfg.Packed = true
			ds := j.dispatchers(cfg)
			all := j.buffers(newLayer(cfg, j.hosts, toOneExpert, 1), 0, func(int) int { return 0 })
			j.all(func(ctx context.Context, rank int) error {
				return ds[rank].Dispatch(ctx, all[rank].received, all[rank].tokens)
			})
			before := slices.Clone(all[7].read())
			shorten(all[7])
			j.try(func(ctx context.Context, rank int) error {
				return ds[rank].Combine(ctx, all[rank].combined, all[rank].results)
			})
			j.requireFailure(ibchan.ErrAborted, cause)
			ranktest.RequireBytes(t, before, all[7].read(), cause)
		}
	})
}

func TestCallsThatDiffer(t *testing.T) {
	ranktest.Each(t, slices.Concat(bothMemories, betweenHosts), func(t *testing.T, path ranktest.Path) {
		for _, odd := range []string{"combine", "dispatcher", "barrier"} {
			j := start(t, path)
			group, err := collectives.New(j.ranks[2].Comm)
			require.NoError(t, err)
			ds, others := j.dispatchers(small), j.dispatchers(small)
			j.run(ds, small, uniform, 1)
			all := j.buffers(newLayer(small, j.hosts, uniform, 1), 0, oddRanksHaveMore)
			errs := j.try(func(ctx context.Context, rank int) error {
				switch b := all[rank]; {
				case rank != 2:
					return ds[rank].Dispatch(ctx, b.received, b.tokens)
				case odd == "combine":
					return ds[rank].Combine(ctx, b.combined, b.results)
				case odd == "dispatcher":
					return others[rank].Dispatch(ctx, b.received, b.tokens)
				}
				return group.On(j.ranks[rank].Stream).Barrier(ctx)
			})
			for rank, b := range all {
				require.ErrorIs(t, errs[rank], ibchan.ErrMismatch, odd)
				ranktest.RequireBytes(t, b.before, b.read(), odd)
			}
		}
	})
}

func TestConfigurationsThatDiffer(t *testing.T) {
	j := start(t, ranktest.HostNVL)
	for _, err := range j.try(func(ctx context.Context, rank int) error {
		cfg := small
		cfg.Packed = rank == 3
		_, err := moe.New(ctx, j.ranks[rank].Comm, cfg)
		return err
	}) {
		ranktest.RequireError(t, err, ibchan.ErrMismatch, "Packed:true")
	}
}

func TestRefusedConfigurations(t *testing.T) {
	comm := start(t, ranktest.HostNVL, 0).ranks[0].Comm
	for cause, spoil := range map[string]func(*moe.Config){
		"there are 0 experts":         func(c *moe.Config) { c.Experts = 0 },
		"there are 1025 experts":      func(c *moe.Config) { c.Experts = 1025 },
		"TopK is 33":                  func(c *moe.Config) { c.TopK = 33 },
		"a positive multiple of 8":    func(c *moe.Config) { c.Hidden = 12 },
		"a positive multiple of 128":  func(c *moe.Config) { c.FP8 = true },
		"MaxTokens is 0":              func(c *moe.Config) { c.MaxTokens = 0 },
		"MaxTokens is 1099511627776":  func(c *moe.Config) { c.MaxTokens = 1 << 40 },
		"the channel is 2, and the c": func(c *moe.Config) { c.Channel = 2 },
	} {
		cfg := small
		spoil(&cfg)
		_, err := moe.New(t.Context(), comm, cfg)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, cause)
	}
	_, err := moe.NewAllToAll(t.Context(), comm, moe.AllToAllConfig{MaxRows: 1})
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "RowBytes is 0")
	_, err = moe.New(t.Context(), nil, small)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "nil")

	var none ibchan.Buffer
	for _, d := range []*moe.Dispatcher{nil, {}} {
		require.ErrorIs(t, d.Combine(t.Context(), none, none), ibchan.ErrInvalid)
		require.NoError(t, d.Close())
	}
	require.ErrorIs(t, (*moe.AllToAll)(nil).Recv(t.Context(), none, none), ibchan.ErrInvalid)
}

func TestRefusedCallsHarmNothing(t *testing.T) {
	ranktest.Each(t, bothMemories, func(t *testing.T, path ranktest.Path) {
		j, ctx := start(t, path), t.Context()
		ds, others := j.dispatchers(small), j.dispatchers(small)
		all := j.buffers(newLayer(small, j.hosts, uniform, 1), 0, oddRanksHaveMore)
		d, b := ds[0], all[0]
		spoilers := map[string]func(*moe.Tokens, *moe.Received){
			"src.Values: it holds int32":        func(in *moe.Tokens, _ *moe.Received) { in.Values = in.Experts },
			"src.Values: its 2 bytes are not":   func(in *moe.Tokens, _ *moe.Received) { in.Values = in.Values.Slice(0, 1) },
			"and may have up to 37":             func(in *moe.Tokens, _ *moe.Received) { in.Values = b.results },
			"src.Experts: it has 4 bytes":       func(in *moe.Tokens, _ *moe.Received) { in.Experts = in.Experts.Slice(0, 1) },
			"src.Weights: it has 0 bytes":       func(in *moe.Tokens, _ *moe.Received) { in.Weights = ibchan.Buffer{} },
			"dst.Values: the length is negat":   func(_ *moe.Tokens, out *moe.Received) { out.Values = out.Values.Slice(0, 1<<30) },
			"do not divide among 4 local":       func(_ *moe.Tokens, out *moe.Received) { out.Values = out.Values.Slice(0, small.Hidden) },
			"dst.Scales: it has 444 bytes":      func(in *moe.Tokens, out *moe.Received) { out.Scales = in.Weights },
			"dst.Counts: it has 12 bytes":       func(_ *moe.Tokens, out *moe.Received) { out.Counts = out.Counts.Slice(0, 3) },
			"dst.Counts: it overlaps dst.Value": func(_ *moe.Tokens, out *moe.Received) { out.Values = j.arenas[0].Buffer(0, 192*1000, ibchan.BFloat16) },
		}
		if path.Memory == ibchan.GPUMemory {
			spoilers["is not aligned to 16"] = func(in *moe.Tokens, _ *moe.Received) { in.Values = in.Values.Slice(1, small.Hidden) }
			spoilers["it is host memory"] = func(_ *moe.Tokens, out *moe.Received) { out.Counts = ibchan.Host(make([]int32, 4)) }
		}
		for cause, spoil := range spoilers {
			in, out := b.tokens, b.received
			spoil(&in, &out)
			ranktest.RequireError(t, d.Dispatch(ctx, out, in), ibchan.ErrInvalid, cause)
		}
		ranktest.RequireError(t, d.DispatchRecv(ctx, b.received), ibchan.ErrInvalid, "there is no send")

		j.all(func(ctx context.Context, rank int) error { return ds[rank].DispatchSend(ctx, all[rank].tokens) })
		ranktest.RequireError(t, d.DispatchSend(ctx, b.tokens), ibchan.ErrInvalid, "not yet received")
		ranktest.RequireError(t, others[0].Dispatch(ctx, b.received, b.tokens), ibchan.ErrInvalid, "a dispatch on channel 0 has been sent")
		ranktest.RequireError(t, others[0].DispatchRecv(ctx, b.received), ibchan.ErrInvalid, "there is no send")
		ranktest.RequireError(t, d.CombineRecv(ctx, b.combined), ibchan.ErrInvalid, "there is no send")
		j.all(func(ctx context.Context, rank int) error {
			b := all[rank]
			return cmp.Or(ds[rank].DispatchRecv(ctx, b.received), ds[rank].Combine(ctx, b.combined, b.results))
		})
		j.verify(all, "after the refusals")
	})
}

func TestClose(t *testing.T) {
	ranktest.Each(t, bothMemories, func(t *testing.T, path ranktest.Path) {
		j := start(t, path)
		ds, others := j.dispatchers(small), j.dispatchers(small)
		require.NoError(t, others[0].Close())
		require.ErrorIs(t, others[0].DispatchSend(t.Context(), moe.Tokens{}), ibchan.ErrClosed)
		j.run(ds, small, mixed, 1)

		require.NoError(t, ds[0].DispatchSend(t.Context(), moe.Tokens{}))
		require.NoError(t, ds[0].Close())
		j.requireFailure(ibchan.ErrAborted, "closed between a send and its receive")
	})
}

func TestContextThatHasEnded(t *testing.T) {
	ranktest.Each(t, bothMemories, func(t *testing.T, path ranktest.Path) {
		j := start(t, path)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, j.dispatchers(small)[0].DispatchSend(ctx, moe.Tokens{}), context.Canceled)
		j.requireFailure(ibchan.ErrAborted, "context canceled")
	})
}

func TestGraphsReplayedOutOfTurn(t *testing.T) {
	for cause, half := range map[string]int{"has sent again": 0, "a receive for which there is no send": 1} {
		j := start(t, ranktest.GPUNVL, 0)
		d, stream := j.dispatchers(small)[0], j.ranks[0].Stream
		b := j.buffers(newLayer(small, j.hosts, uniform, 1), 0, oddRanksHaveMore)[0]
		send, err := stream.Capture(func() error { return d.DispatchSend(t.Context(), b.tokens) })
		require.NoError(t, err)
		receive, err := stream.Capture(func() error { return d.DispatchRecv(t.Context(), b.received) })
		require.NoError(t, err)
		graph := send
		if half == 1 {
			graph = receive
		}
		require.NoError(t, cmp.Or(graph.Launch(stream), graph.Launch(stream), stream.Sync(), send.Close(), receive.Close()))
		j.requireFailure(ibchan.ErrAborted, cause)
		ranktest.RequireBytes(t, b.before, b.read(), cause)
	}
}
