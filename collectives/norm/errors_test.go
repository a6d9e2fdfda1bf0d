package norm_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/norm"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var usual = norm.Config{Hidden: 64, Type: ibchan.BFloat16}

func TestBadConfigs(t *testing.T) {
	comm := ranktest.Start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 1})[0].Comm
	for cfg, text := range map[norm.Config]string{
		{Hidden: 64, Type: ibchan.Int32}:                  "must be bfloat16, float16 or float32",
		{Hidden: 0, Type: ibchan.Float16}:                 "a multiple of 8, up to 32768",
		{Hidden: 12, Type: ibchan.Float16}:                "a multiple of 8",
		{Hidden: 16388, Type: ibchan.Float32}:             "a multiple of 4, up to 16384",
		{Hidden: math.MaxInt &^ 7, Type: ibchan.BFloat16}: "up to 32768",
		{Hidden: 8, Type: ibchan.Float16, Blocks: -1}:     "0 or more",
	} {
		_, err := norm.New(t.Context(), comm, cfg)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, text)
	}
	_, err := norm.New(t.Context(), nil, usual)
	require.ErrorIs(t, err, ibchan.ErrInvalid)
	var none *norm.Norm
	require.ErrorIs(t, none.AllReduce(t.Context(), norm.Args{}), ibchan.ErrInvalid)
	require.NoError(t, none.Close())
}

func TestConfigsThatDiffer(t *testing.T) {
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 3})
	for _, err := range ranktest.All(ranks, func(r ranktest.Rank) error {
		_, err := norm.New(t.Context(), r.Comm, norm.Config{Hidden: 64 + r.Rank()/2*8, Type: ibchan.Float32})
		return err
	}) {
		ranktest.RequireError(t, err, ibchan.ErrMismatch, `rank 2 has "{Hidden:72`)
	}
}

func TestBadArgumentsLoseNothing(t *testing.T) {
	ranktest.Each(t, mappedPaths, func(t *testing.T, path ranktest.Path) {
		p := newProblem(usual, 2, 2, 1)
		j := start(t, ranktest.Job{Path: path, Ranks: 2}, len(p.src[0]))
		j.open(t, usual)
		shifted := func(at, by int) ibchan.Buffer { return j.arenas[0].Buffer(at*j.stride+by, len(p.src[0]), usual.Type) }
		skew := 1 // Host memory may have any alignment.
		if path.Memory == ibchan.GPUMemory {
			skew = 16
		}
		changes := map[string]func(*norm.Args){
			"Dst has 64 elements, and Src has 128":          func(a *norm.Args) { a.Dst = a.Dst.Slice(0, 64) },
			"Residual has 0 elements":                       func(a *norm.Args) { a.Residual = ibchan.Buffer{} },
			"the 72 elements of Src are not":                func(a *norm.Args) { a.Src = a.Src.Slice(0, 72) },
			"Weight has 8":                                  func(a *norm.Args) { a.Weight = a.Weight.Slice(0, 8) },
			"Weight: the length is negative":                func(a *norm.Args) { a.Weight = a.Weight.Slice(0, 65) },
			"Src: it holds float16, and must hold bfloat16": func(a *norm.Args) { a.Src = j.arenas[0].Buffer(0, 256, ibchan.Float16) },
			"epsilon is -1":                                 func(a *norm.Args) { a.Epsilon = -1 },
			"epsilon is NaN":                                func(a *norm.Args) { a.Epsilon = float32(math.NaN()) },
			"Dst overlaps ResidualOut":                      func(a *norm.Args) { a.Dst = a.ResidualOut },
			"Dst overlaps Residual,":                        func(a *norm.Args) { a.Dst = a.Residual },
			"Dst overlaps Src":                              func(a *norm.Args) { a.Dst = shifted(srcAt, 16) },
			"ResidualOut overlaps Residual":                 func(a *norm.Args) { a.ResidualOut = shifted(residualAt, skew) },
			"ResidualOut overlaps Src":                      func(a *norm.Args) { a.ResidualOut = a.Src },
			"ResidualOut overlaps Weight":                   func(a *norm.Args) { a.Weight = a.ResidualOut.Slice(64, 64) },
		}
		if path.Memory == ibchan.GPUMemory {
			changes["is not aligned to 16 bytes"] = func(a *norm.Args) { a.Dst = shifted(dstAt, 2) }
		}
		for text, change := range changes {
			a := j.prepare(p, 0, false)
			change(&a)
			ranktest.RequireError(t, j.norms[0].AllReduce(t.Context(), a), ibchan.ErrInvalid, text)
			j.arenas[0].RequireSentinels(0, srcAt*j.stride)
		}
		requireResults(t, p.solve(t), 0, j.run(t, p, false), "after the refusals")

		require.NoError(t, errors.Join(j.norms[0].Close(), j.norms[0].Close()))
		ranktest.RequireError(t, j.norms[0].AllReduce(t.Context(), j.prepare(p, 0, false)), ibchan.ErrClosed, "Close was called")
	})
}

// eachAlgorithm runs a test on the host, and on each of the GPU's kernels.
func eachAlgorithm(t *testing.T, test func(t *testing.T, j *job, args []norm.Args)) {
	for _, c := range []ranktest.Job{
		{Path: ranktest.HostNVL, Ranks: 3}, {Path: ranktest.HostTCP, Ranks: 3},
		{Path: ranktest.GPUNVL, Ranks: 2}, {Path: ranktest.GPUNVL, Ranks: 3}, {Path: ranktest.GPUTCP, Ranks: 3},
	} {
		t.Run(fmt.Sprint(c.Path.Name, "-", c.Ranks), func(t *testing.T) {
			p := newProblem(usual, c.Ranks, 2, 1)
			j := start(t, c, len(p.src[0]))
			j.open(t, usual)
			test(t, j, j.prepareAll(p, false))
		})
	}
}

func firstTokens(a norm.Args, n int) norm.Args {
	for _, b := range []*ibchan.Buffer{&a.Dst, &a.ResidualOut, &a.Src, &a.Residual} {
		*b = b.Slice(0, n*usual.Hidden)
	}
	return a
}

func TestCallsThatDiffer(t *testing.T) {
	for _, name := range []string{"fewer tokens", "no tokens", "epsilon", "hidden"} {
		t.Run(name, func(t *testing.T) {
			eachAlgorithm(t, func(t *testing.T, j *job, args []norm.Args) {
				switch name {
				case "fewer tokens":
					args[1] = firstTokens(args[1], 1)
				case "no tokens":
					args[1] = firstTokens(args[1], 0)
				case "epsilon":
					args[1].Epsilon *= 2
				default:
					first := j.norms[1]
					j.open(t, norm.Config{Hidden: 2 * usual.Hidden, Type: usual.Type})
					j.norms[1] = first
					for rank := range args {
						if rank != 1 {
							args[rank].Weight = args[rank].Residual
						}
					}
				}
				for _, err := range j.each(t, func(rank int) error { return j.norms[rank].AllReduce(t.Context(), args[rank]) }) {
					require.ErrorIs(t, err, ibchan.ErrMismatch)
				}
			})
		})
	}
}

func TestACancelledRankEndsTheOthersCalls(t *testing.T) {
	eachAlgorithm(t, func(t *testing.T, j *job, args []norm.Args) {
		waiting := ranktest.Go(func() error {
			return errors.Join(j.norms[0].AllReduce(t.Context(), args[0]), j.ranks[0].Wait(t.Context()))
		})
		waiting.RequireBlocked(t)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, j.norms[1].AllReduce(ctx, args[1]), context.Canceled)
		require.ErrorIs(t, waiting.Next(t), ibchan.ErrAborted)
	})
}
