package collectives_test

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/internal/wait"
)

//go:generate go run ../internal/cmd/cubingen testdata/neighbours.cu

//go:embed testdata/neighbours.cubins
var neighboursImage []byte

type neighbourArgs struct {
	flags, dst, src gpu.Ptr
	count, first    uint32
}

// neighbours are one rank's kernels of testdata/neighbours.cu, and their flags.
type neighbours struct {
	produce, consume *gpu.Kernel
	flags            *gpu.Pinned
}

func loadNeighbours(t *testing.T, d *gpu.Device) (n neighbours) {
	module, err := d.Load(neighboursImage)
	require.NoError(t, err)
	n.produce, err = module.Kernel("produce")
	require.NoError(t, err)
	n.consume, err = module.Kernel("consume")
	require.NoError(t, err)
	n.flags, err = d.AllocPinned(4 * (1 + d.Multiprocessors()))
	require.NoError(t, err)
	t.Cleanup(func() {
		n.flag(0).Store(1)
		require.NoError(t, n.flags.Close())
	})
	return n
}

func (n neighbours) flag(i int) *atomic.Uint32 {
	return abi.At[atomic.Uint32](abi.Addr(n.flags.Bytes()[4*i:]))
}

func counters(t *testing.T, r ranktest.Rank) (blocks, posts uint64) {
	n, err := r.Counters()
	require.NoError(t, err)
	for _, c := range n.Channels {
		posts += c.Posts
	}
	return n.Blocks, posts
}

// A staging is a producer, a call on its output and a consumer of that call's, on two ranks.
// The producer of rank r counts from r*1000.
type staging struct {
	early, captured bool
	// count is the int32s of the input, and outputs those of the output.
	count, outputs int
	call           func(g *collectives.Group, rank int, dst, src ibchan.Buffer) error
	want           func(rank, i int) uint32
	// patience is how long the blocks have to start.
	patience time.Duration
}

// try returns an error unless a block for each channel starts while the producer is held, and
// all else waits for it.
func (s staging) try(t *testing.T, j *job, kernels []neighbours) error {
	in, out, seen := 0, 4*s.count, 4*(s.count+s.outputs)
	end, width := seen+4*s.outputs, uint64(j.ranks[0].Geometry().Channels)
	enqueue := func(b *ranktest.Bench) error {
		rank, group := b.Comm.Rank(), b.Group
		at := func(offset, count int) ibchan.Buffer { return b.Arena.Buffer(offset, 4*count, ibchan.Int32) }
		if s.early {
			group = group.Early()
		}
		k, l := kernels[rank], gpu.Launch{Blocks: 1, Threads: 256, Stream: b.Stream}
		before := neighbourArgs{flags: k.flags.Ptr(), dst: at(in, 0).Ptr(), count: uint32(s.count), first: uint32(1000 * rank)}
		after := neighbourArgs{dst: at(seen, 0).Ptr(), src: at(out, 0).Ptr(), count: uint32(s.outputs)}
		return errors.Join(k.produce.Launch(l, gpu.Arg(&before)), s.call(group, rank, at(out, s.outputs), at(in, s.count)), k.consume.Launch(l, gpu.Arg(&after)))
	}
	release := func(value uint32) {
		for _, k := range kernels {
			k.flag(0).Store(value)
		}
	}
	release(1)
	j.must(t, enqueue) // A first call may allocate.
	run := enqueue
	if s.captured {
		graphs := j.capture(t, enqueue)
		run = func(b *ranktest.Bench) error { return graphs[b.Comm.Rank()].Launch(b.Stream) }
	}

	var blocks, posts [2]uint64
	for rank, b := range j.benches {
		require.NoError(t, b.Stream.Sync())
		b.Arena.Write(0, ranktest.Sentinels(end))
		blocks[rank], posts[rank] = counters(t, b.Rank)
	}
	release(0)
	require.NoError(t, errors.Join(j.all(run)...))
	var errs []error
	for rank, b := range j.benches {
		started := func() uint64 { n, _ := counters(t, b.Rank); return n - blocks[rank] }
		if !wait.Until(s.patience, func() bool { return started() == width }) {
			errs = append(errs, fmt.Errorf("%d of %d blocks started early", started(), width))
		}
	}
	time.Sleep(10 * time.Millisecond) // Room for a kernel that does not wait to show itself.
	for rank, b := range j.benches {
		_, now := counters(t, b.Rank)
		require.Equal(t, posts[rank], now, "something was sent before its producer ended")
		ranktest.RequireBytes(t, ranktest.Sentinels(end), b.Arena.Read(0, end), "memory while the producer is held")
	}

	release(1)
	for rank, b := range j.benches {
		require.NoError(t, errors.Join(b.Wait(t.Context()), b.Stream.Sync()))
		var want []byte
		for i := range s.outputs {
			want = binary.NativeEndian.AppendUint32(want, s.want(rank, i))
		}
		ranktest.RequireBytes(t, want, b.Arena.Read(seen, len(want)), "what the consumer saw")
	}
	return errors.Join(errs...)
}

func TestEarlyDispatch(t *testing.T) {
	// A channel takes at least 4 KiB of a shard, so this is the least that needs all eight.
	// A long one goes in slots, even to a mapped peer, and fills one on each channel.
	const shard, long, ranks = 8 << 10, 256 << 10, 2
	ctx := t.Context()
	reduceScatter := func(shard int) staging {
		return staging{
			count: ranks * shard, outputs: shard,
			call: func(g *collectives.Group, _ int, dst, src ibchan.Buffer) error {
				return g.ReduceScatter(ctx, dst, src, collectives.Sum)
			},
			want: func(rank, i int) uint32 { return uint32(1000 + 2*(rank*shard+i)) },
		}
	}
	kinds := map[string]staging{
		"short":  reduceScatter(shard),
		"direct": reduceScatter(long),
		"executor": {
			count: long, outputs: long,
			call: func(g *collectives.Group, _ int, dst, src ibchan.Buffer) error {
				return g.AllReduce(ctx, dst, src, collectives.Sum)
			},
			want: func(_, i int) uint32 { return uint32(1000 + 2*i) },
		},
		"transfer": {
			count: shard, outputs: shard,
			call: func(g *collectives.Group, rank int, dst, src ibchan.Buffer) error {
				return g.SendRecv(ctx, collectives.Send(1-rank, src), collectives.Recv(1-rank, dst))
			},
			want: func(rank, i int) uint32 { return uint32(1000*(1-rank) + i) },
		},
	}
	ranktest.Each(t, graphPaths, func(t *testing.T, path ranktest.Path) {
		j := start(t, ranktest.Job{Path: path, Ranks: ranks, Config: eightChannels}, 4*long)
		device := j.ranks[0].Device()
		if major, _ := device.Capability(); major < 9 {
			t.Skip("needs a GPU with compute capability 9.0")
		}
		kernels := []neighbours{loadNeighbours(t, device), loadNeighbours(t, device)}
		for name, s := range kinds {
			for _, s.captured = range []bool{true, false} {
				t.Run(fmt.Sprint(name, "/captured=", s.captured), func(t *testing.T) {
					s.early, s.patience = true, time.Second
					require.NoError(t, s.try(t, j, kernels))
				})
			}
		}
		if path != ranktest.GPUNVL {
			return
		}
		t.Run("unasked", func(t *testing.T) {
			s := reduceScatter(shard)
			s.patience = time.Second
			require.NoError(t, s.try(t, j, kernels))
		})
		t.Run("goes red", func(t *testing.T) {
			off, short := reduceScatter(shard), reduceScatter(shard/8*7)
			off.captured, off.patience = true, 100*time.Millisecond
			require.ErrorContains(t, off.try(t, j, kernels), "0 of 8 blocks started early")
			short.early, short.captured, short.patience = true, true, 100*time.Millisecond
			require.ErrorContains(t, short.try(t, j, kernels), "7 of 8 blocks started early")
		})
	})
}

// While a short call waits for a late rank, the next call's blocks start. Those behind a long call would only take
// multiprocessors from the program.
func TestShortCallsLetTheNextStart(t *testing.T) {
	const short, long = 1 << 10, 4 << 20
	ctx := t.Context()
	j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2, Config: eightChannels}, 2*long)
	if major, _ := j.ranks[0].Device().Capability(); major < 9 {
		t.Skip("needs a GPU with compute capability 9.0")
	}
	for name, call := range map[string]func(g *collectives.Group, rank int, dst, src ibchan.Buffer) error{
		"executor": func(g *collectives.Group, _ int, dst, src ibchan.Buffer) error {
			return g.Using(collectives.Ring).AllReduce(ctx, dst, src, collectives.Sum)
		},
		"transfer": func(g *collectives.Group, rank int, dst, src ibchan.Buffer) error {
			return g.SendRecv(ctx, collectives.Send(1-rank, src), collectives.Recv(1-rank, dst))
		},
	} {
		for bytes, want := range map[int]uint64{short: 2, long: 8} {
			t.Run(fmt.Sprint(name, "/", bytes), func(t *testing.T) {
				twice := func(b *ranktest.Bench) error {
					dst, src := b.Arena.Buffer(0, bytes, ibchan.Int32), b.Arena.Buffer(bytes, bytes, ibchan.Int32)
					return errors.Join(call(b.Group, b.Comm.Rank(), dst, src), call(b.Group, b.Comm.Rank(), dst, src))
				}
				first, late := j.benches[0], j.benches[1]
				j.must(t, twice) // A first call may allocate.
				require.NoError(t, errors.Join(first.Wait(ctx), late.Wait(ctx)))
				before, _ := counters(t, first.Rank)
				started := func() uint64 { n, _ := counters(t, first.Rank); return n - before }

				require.NoError(t, twice(first))
				wait.Until(time.Second, func() bool { return started() >= want })
				time.Sleep(10 * time.Millisecond) // Room for more blocks to show themselves.
				got := started()
				require.NoError(t, errors.Join(twice(late), first.Wait(ctx), late.Wait(ctx)))
				require.Equal(t, want, got)
			})
		}
	}
}
