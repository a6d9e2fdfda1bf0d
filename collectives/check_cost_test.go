package collectives_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/ranktest"
)

var uncheckedImages = flag.String("unchecked", "../bin/unchecked", "the folder of the kernels from `make unchecked-kernels`")

// BenchmarkCheck measures what comparing calls adds to one of 1 KiB. Groups with and
// without it take turns on one communicator, a burst of calls each.
func BenchmarkCheck(b *testing.B) {
	for _, c := range []struct {
		path  ranktest.Path
		ranks int
	}{{ranktest.HostNVL, 2}, {ranktest.GPUNVL, 2}, {ranktest.GPUNVL, 4}, {ranktest.GPUNVL, 8}} {
		b.Run(fmt.Sprint(c.path.Name, "/ranks=", c.ranks), func(b *testing.B) {
			ranks := ranktest.Start(b, ranktest.Job{Path: c.path, Ranks: c.ranks})
			var with, without []*collectives.Group
			var arenas []ranktest.Arena
			for _, r := range ranks {
				group, err := collectives.New(r.Comm)
				require.NoError(b, err)
				with, without = append(with, group.On(r.Stream)), append(without, withoutCheck(b, r.Comm).On(r.Stream))
				arenas = append(arenas, r.NewArena(b, 2<<10))
			}
			for _, name := range []string{"reduce_scatter", "all_gather", "all_reduce"} {
				b.Run(name, func(b *testing.B) {
					burst := func(groups []*collectives.Group) float64 { return timeBurst(b, ranks, groups, arenas, name) }
					burst(with)
					burst(without)
					var bare, added []float64
					for b.Loop() {
						checked, unchecked := burst(with), burst(without)
						bare, added = append(bare, unchecked), append(added, checked-unchecked)
					}
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(median(bare), "unchecked-ns")
					b.ReportMetric(median(added), "added-ns")
				})
			}
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func withoutCheck(b *testing.B, comm *ibchan.Comm) *collectives.Group {
	read := func(name string) []byte {
		image, err := os.ReadFile(filepath.Join(*uncheckedImages, name))
		require.NoError(b, err, "run `make unchecked-kernels`")
		return image
	}
	var group *collectives.Group
	var err error
	if comm.Device() == nil {
		group, err = collectives.WithoutCheck(comm)
	} else {
		group, err = collectives.WithKernels(comm, read("direct.fatbin"), read("executor.fatbin"))
	}
	require.NoError(b, err)
	return group
}

// timeBurst returns the nanoseconds that a call takes.
func timeBurst(b *testing.B, ranks []ranktest.Rank, groups []*collectives.Group, arenas []ranktest.Arena, name string) float64 {
	const calls, n = 500, 1 << 10
	start := time.Now()
	errs := ranktest.All(ranks, func(r ranktest.Rank) (err error) {
		ctx, g, a := context.Background(), groups[r.Rank()], arenas[r.Rank()]
		whole, other, part := a.Buffer(0, n, ibchan.Float32), a.Buffer(n, n, ibchan.Float32), a.Buffer(n, n/r.Size(), ibchan.Float32)
		for i := 0; i < calls && err == nil; i++ {
			switch name {
			case "reduce_scatter":
				err = g.ReduceScatter(ctx, part, whole, collectives.Sum)
			case "all_gather":
				err = g.AllGather(ctx, whole, part)
			default:
				err = g.AllReduce(ctx, other, whole, collectives.Sum)
			}
		}
		if r.Device() != nil && err == nil {
			err = cmp.Or(r.Stream.Sync(), r.Err())
		}
		return err
	})
	elapsed := time.Since(start)
	require.NoError(b, cmp.Or(errs...))
	return float64(elapsed) / calls
}
