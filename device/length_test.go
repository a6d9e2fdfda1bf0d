package device_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestWrongLengthFailsEveryRank(t *testing.T) {
	slot := small.Geometry.SlotBytes()
	ranktest.Each(t, ranktest.GPUPaths, func(t *testing.T, path ranktest.Path) {
		for _, c := range []struct {
			name, kernel string
			lengths      []int // by rank
			finder       int   // the first rank whose length differs
		}{
			{"recv of more", "chain", []int{8, 9}, 1},
			{"forward of less", "chain", []int{2 * slot, slot, slot}, 1},
			{"recv after forward", "chain", []int{slot, slot, 1}, 2},
			{"recv after release", "in_place", []int{4*slot + 1, 5 * slot}, 1},
			{"recv after a Pipeline", "by_pipeline", []int{4*slot + 1, 4*slot + 2}, 1},
			{"recv after a Stepper", "by_stepper", []int{4*slot + 1, 5 * slot}, 1},
		} {
			t.Run(c.name, func(t *testing.T) {
				ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: len(c.lengths), Config: small})
				kernels, arenas := make([]*gpu.Kernel, len(ranks)), make([]ranktest.Arena, len(ranks))
				for i, r := range ranks {
					kernels[i], arenas[i] = kernelOf(t, r, c.kernel), r.NewArena(t, 3*c.lengths[i])
				}
				errs := ranktest.Finish(t.Context(), ranks, func(r ranktest.Rank) error {
					n, arena := c.lengths[r.Rank()], arenas[r.Rank()]
					return launchOn(r, kernels[r.Rank()], 1, args{dst: at(arena, n), src: at(arena, 0), bytes: n, rounds: 1})
				})
				text := fmt.Sprintf("count is %d bytes on rank %d and %d bytes on rank %d", c.lengths[c.finder], c.finder, c.lengths[c.finder-1], c.finder-1)
				ranktest.RequireError(t, errs[c.finder], ibchan.ErrMismatch, text)
				for _, r := range ranks {
					ranktest.RequireError(t, r.Failure(t), ibchan.ErrMismatch, text)
				}
			})
		}
	})
}

// Full slots come without a length, so the receiver finds those of earlier messages.
func TestMessagesMeetSlotsInPlace(t *testing.T) {
	slot := small.Geometry.SlotBytes()
	ranktest.Each(t, ranktest.GPUPaths, func(t *testing.T, path ranktest.Path) {
		ranktest.Run(t, ranktest.Job{Path: path, Ranks: 2, Config: small}, func(t *testing.T, r ranktest.Rank) {
			arena := r.NewArena(t, 24*slot)
			launch := load(t, r, "in_place")
			for _, n := range []int{1, slot, 7*slot + 3, 5, 4 * slot} {
				want := ranktest.Sentinels(2*n + 1)
				arena.Write(0, slices.Concat(message(r.Rank(), n), want))
				require.NoError(t, launch(1, args{dst: at(arena, n), src: at(arena, 0), bytes: n}))
				require.NoError(t, r.Wait(t.Context()))
				if r.Rank() == 1 {
					copy(want, slices.Repeat(message(0, n), 2))
				}
				ranktest.RequireBytes(t, want, arena.Read(n, len(want)), fmt.Sprint(n, " bytes"))
			}
		})
	})
}

// One warp of a Pipeline or a Stepper counts the descriptors that another posts, and a short slot takes two.
func TestMessagesMeetSlotsOfControlWarps(t *testing.T) {
	const rounds = 3
	slot := small.Geometry.SlotBytes()
	ranktest.Each(t, ranktest.GPUPaths, func(t *testing.T, path ranktest.Path) {
		ranktest.Run(t, ranktest.Job{Path: path, Ranks: 2, Config: small}, func(t *testing.T, r ranktest.Rank) {
			arena := r.NewArena(t, 32*slot)
			for _, kernel := range []string{"by_pipeline", "by_stepper"} {
				launch := load(t, r, kernel)
				for _, c := range []struct{ bytes, tile int }{{1, 0}, {slot, 0}, {7*slot + 3, 0}, {4001, 100}, {4 * slot, 0}} {
					want := ranktest.Sentinels(rounds*c.bytes + 1)
					arena.Write(0, slices.Concat(message(r.Rank(), c.bytes), want))
					require.NoError(t, launch(1, args{dst: at(arena, c.bytes), src: at(arena, 0), bytes: c.bytes, rounds: rounds, offset: c.tile}))
					require.NoError(t, r.Wait(t.Context()))
					if r.Rank() == 1 {
						copy(want, slices.Repeat(message(0, c.bytes), rounds))
					}
					ranktest.RequireBytes(t, want, arena.Read(c.bytes, len(want)), fmt.Sprint(kernel, c))
				}
			}
		})
	})
}
