package moe_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestAllToAll(t *testing.T) {
	paths := slices.Concat(bothMemories, betweenHosts, []ranktest.Path{ranktest.HostGDASim, ranktest.GPUGDATCP})
	ranktest.Each(t, paths, func(t *testing.T, path ranktest.Path) {
		j, r := start(t, path), rand.New(rand.NewPCG(1, 2))
		for _, cfg := range []moe.AllToAllConfig{{RowBytes: 1, MaxRows: 700}, {RowBytes: 48, MaxRows: 50}, {RowBytes: 4099, MaxRows: 12}} {
			as := j.allToAlls(cfg)
			for round, most := range []int{cfg.MaxRows / 4, 0, 2} {
				// parts is by source and then by target.
				var parts [4][4][]byte
				for i := range 16 {
					parts[i/4][i%4] = oracle.Random(oracle.Uint8, r.IntN(most+1)*cfg.RowBytes, r.Uint64())
				}
				sheets, calls := make([]sheet, 4), make([]func(context.Context) error, 4)
				for rank := range sheets {
					var sent, received []byte
					var sendCounts, recvCounts []float64
					for peer := range 4 {
						to, from := parts[rank][peer], parts[peer][rank]
						sent, sendCounts = append(sent, to...), append(sendCounts, float64(len(to)/cfg.RowBytes))
						received, recvCounts = append(received, from...), append(recvCounts, float64(len(from)/cfg.RowBytes))
					}
					// The buffers are unaligned by as many bytes as the rank, and both have rows to spare.
					s, shift := &sheets[rank], ranktest.Sentinels(rank)
					s.arena = j.arenas[rank]
					sent = append(sent, make([]byte, cfg.MaxRows*cfg.RowBytes-len(sent))...)
					received = append(received, ranktest.Sentinels(rank%2*cfg.RowBytes)...)
					src := s.input(ibchan.Uint8, slices.Concat(shift, sent)).Slice(rank, len(sent))
					dst := s.output(ibchan.Uint8, slices.Concat(shift, received)).Slice(rank, len(received))
					counts := s.input(ibchan.Int32, oracle.Encode(oracle.Int32, sendCounts...))
					learnt := s.output(ibchan.Int32, oracle.Encode(oracle.Int32, recvCounts...))
					s.write()
					calls[rank] = func(ctx context.Context) error {
						if rank == round {
							return cmp.Or(as[rank].Send(ctx, src, counts), as[rank].Recv(ctx, dst, learnt))
						}
						return as[rank].Run(ctx, dst, learnt, src, counts)
					}
				}
				j.all(func(ctx context.Context, rank int) error { return calls[rank](ctx) })
				for rank, s := range sheets {
					ranktest.RequireBytes(t, s.end, s.read(), fmt.Sprintf("%+v, round %d, rank %d", cfg, round, rank))
				}
			}
		}
	})
}

func TestAllToAllFailsOnWrongCounts(t *testing.T) {
	ranktest.Each(t, bothMemories, func(t *testing.T, path ranktest.Path) {
		for cause, counts := range map[string][]float64{
			"the count for rank 1 is -2, and src has 4 rows left":         {1, -2},
			"the count for rank 1 is 2147483647, and src has 0 rows left": {5, 1<<31 - 1},
			"rank 1 gets 5 rows, and dst has room for 4":                  {0, 5},
		} {
			j := start(t, path, 0, 0)
			as, sheets := j.allToAlls(moe.AllToAllConfig{RowBytes: 8, MaxRows: 5}), []sheet{{arena: j.arenas[0]}, {arena: j.arenas[1]}}
			var args [2][4]ibchan.Buffer
			for rank, counts := range [][]float64{counts, {0, 0}} {
				s := &sheets[rank]
				args[rank] = [4]ibchan.Buffer{
					s.output(ibchan.Int64, make([]byte, 4*8)), s.output(ibchan.Int32, make([]byte, 8)),
					s.input(ibchan.Int64, make([]byte, 5*8)), s.input(ibchan.Int32, oracle.Encode(oracle.Int32, counts...)),
				}
				s.write()
			}
			j.try(func(ctx context.Context, rank int) error {
				return as[rank].Run(ctx, args[rank][0], args[rank][1], args[rank][2], args[rank][3])
			})
			j.requireFailure(ibchan.ErrAborted, cause)
			ranktest.RequireBytes(t, sheets[1].before, sheets[1].read(), cause)
		}
	})
}
