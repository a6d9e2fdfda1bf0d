package collectives_test

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/trace"
)

// shallowSlot is the size of a slot of the shallow geometry, and so of its longest shard for LL.
const shallowSlot = 128

// Calls by LL and by the executor take turns on rings of two slots, so each must leave the counters right for the other.
func TestShortCallsOnHostMemoryUseLL(t *testing.T) {
	for _, ranks := range []int{1, 2, 3, 8} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			var recorder trace.Recorder
			cfg := shallow
			cfg.Profiler = &recorder
			j, d := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: ranks, Config: cfg}, 5*shallowSlot), dealer{ranks: ranks}
			var want []string
			for _, m := range methods(collectives.Direct, collectives.OneShot) {
				for _, n := range []int{8, shallowSlot, 5 * shallowSlot, 72, 0, shallowSlot + 8, 24} {
					trial, protocol := d.deal(m, bytesOf(n)), "ll"
					if m.uneven || n > shallowSlot && m.collective != plan.Barrier {
						protocol = "simple"
					}
					j.run(t, trial)
					trial.Unaligned = !trial.Unaligned // It is repeated on other memory.
					j.run(t, trial)
					want = append(want, protocol, protocol)
				}
			}
			require.NoError(t, cmp.Or(j.all(func(b *ranktest.Bench) error { return b.FlushEvents(t.Context()) })...))
			require.Len(t, recorder.Recording(), ranks)
			for _, rank := range recorder.Recording() {
				var got []string
				for _, call := range rank.Calls {
					got = append(got, call.Protocol)
				}
				require.Equal(t, want, got)
			}
		})
	}
}

// Rank 0 makes a call that differs from its last in one respect, while the others repeat theirs.
func TestRepeatedCallByLLThatDiffersFailsEveryRank(t *testing.T) {
	usual := ranktest.Trial{Collective: plan.ReduceToRoot, Op: oracle.Sum, Type: oracle.Int32, Count: 8}
	for _, c := range []struct {
		field  string
		change func(*ranktest.Trial)
	}{
		{"collective", func(c *ranktest.Trial) { c.Collective = plan.AllReduce }},
		{"count", func(c *ranktest.Trial) { c.Count = 9 }},
		{"count", func(c *ranktest.Trial) { c.Count = 99 }}, // It is too long for LL.
		{"type", func(c *ranktest.Trial) { c.Type = oracle.Float32 }},
		{"operator", func(c *ranktest.Trial) { c.Op = oracle.Max }},
		{"root", func(c *ranktest.Trial) { c.Root = 1 }},
		{"plan", func(c *ranktest.Trial) { c.Algorithm = collectives.Ring }},
	} {
		j, odd := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 3, Config: shallow}, 400), usual
		c.change(&odd)
		j.run(t, usual)
		errs := j.all(func(b *ranktest.Bench) error {
			if b.Comm.Rank() == 0 {
				return b.Call(odd)
			}
			return b.Call(usual)
		})
		requireErrors(t, errs, ibchan.ErrMismatch, "call 2 differs between ranks: "+c.field+" is ")
	}
}

// A call that is like the last still has its memory checked.
func TestRepeatedCallByLLRefusesBadMemory(t *testing.T) {
	b := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 1}, 16).benches[0]
	w, err := b.NewWindow(t.Context(), 64)
	require.NoError(t, err)
	memory := ranktest.Sentinels(64)
	at := func(offset int) ibchan.Buffer { return ibchan.Host(memory[offset:][:16]) }
	inWindow, registered := ibchan.Host(w.Bytes()[:16]), ibchan.Registered(w, 0, 16, ibchan.Uint8)
	closeWindow := func() { require.NoError(t, w.Close()) }
	for _, c := range []struct {
		good, bad [2]ibchan.Buffer
		between   func()
		text      string
	}{
		{[...]ibchan.Buffer{at(0), at(16)}, [...]ibchan.Buffer{at(0), at(8)}, func() {}, "overlaps"},
		{[...]ibchan.Buffer{at(0), at(0)}, [...]ibchan.Buffer{at(8), at(0)}, func() {}, "overlaps"},
		{[...]ibchan.Buffer{at(0), at(16)}, [...]ibchan.Buffer{at(0).Slice(0, 8), at(16)}, func() {}, "elements"},
		{[...]ibchan.Buffer{at(0), at(16)}, [...]ibchan.Buffer{at(0), ibchan.GPUBytes(4096, 16, ibchan.Uint8)}, func() {}, "given as GPU memory"},
		{[...]ibchan.Buffer{registered, at(0)}, [...]ibchan.Buffer{registered, at(0)}, closeWindow, "dst: its window is closed"},
		{[...]ibchan.Buffer{at(0), at(16)}, [...]ibchan.Buffer{at(0), inWindow}, func() {}, "src: it is in a window that has been closed"},
	} {
		require.NoError(t, b.Group.AllReduce(t.Context(), c.good[0], c.good[1], collectives.Max))
		c.between()
		ranktest.RequireError(t, b.Group.AllReduce(t.Context(), c.bad[0], c.bad[1], collectives.Max), ibchan.ErrInvalid, c.text)
	}
}

// A user's own collective fills no slot that LL reads, however it describes itself.
func TestLLTakesNothingFromAUsersCollective(t *testing.T) {
	j := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 2, Config: shallow}, 16)
	dst := ranktest.Sentinels(16)
	requireErrors(t, j.all(func(b *ranktest.Bench) error {
		if b.Comm.Rank() == 0 {
			return b.Group.Broadcast(t.Context(), ibchan.Host(dst), ibchan.Buffer{}, 1)
		}
		agreement, err := b.Agree(t.Context(), &channel.Call{Collective: "broadcast", Algorithm: "direct", Count: 16, ElementBytes: 1, Root: 1, Channels: 1})
		if err != nil {
			return err
		}
		return agreement.End(t.Context())
	}), ibchan.ErrMismatch, "call 1 differs between ranks: the digest")
	require.Equal(t, ranktest.Sentinels(16), dst)
}

func TestShortTransferSharesTheSlotOfItsLabel(t *testing.T) {
	const longest = shallowSlot - 16
	ranktest.Each(t, []ranktest.Path{ranktest.HostNVL, ranktest.HostTCP}, func(t *testing.T, path ranktest.Path) {
		j, want := start(t, ranktest.Job{Path: path, Ranks: 2, Config: shallow}, 1000), uint64(0)
		for _, c := range []struct{ bytes, slots int }{{0, 1}, {1, 1}, {longest + 1, 2}, {longest, 1}, {shallowSlot + 1, 3}} {
			j.must(t, func(b *ranktest.Bench) error { return deliver(t, b, []message{{from: 0, to: 1, bytes: c.bytes}}) })
			counters, err := j.ranks[0].Counters()
			require.NoError(t, err)
			var posts uint64
			for _, ch := range counters.Channels {
				posts += ch.Posts
			}
			want += uint64(c.slots)
			require.Equal(t, want, posts, "after %d bytes", c.bytes)
		}
	})
}

// Rank 0 has only short parts, and so makes no schedule, while ranks 1 and 2 exchange long ones. Each part takes the slots of a transfer.
func TestAllToAllVJoinsRanksWithShortAndLongParts(t *testing.T) {
	const short = shallowSlot - 16
	bytes := [3][3]int{{5, short, 0}, {1, 700, short + 1}, {short, 5 * shallowSlot, 0}} // by sender and receiver
	slots := [3]uint64{1 + 1, 1 + 2, 1 + 6}
	ranktest.Run(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 3, Config: shallow}, func(t *testing.T, r ranktest.Rank) {
		g, rank := r.NewBench(t, 0).Group, r.Rank()
		for call := range 5 {
			var src, want []byte
			var recvCounts []int
			for peer := range 3 {
				src = append(src, ranktest.PatternOf(9*call+3*rank+peer).Bytes(bytes[rank][peer])...)
				want = append(want, ranktest.PatternOf(9*call+3*peer+rank).Bytes(bytes[peer][rank])...)
				recvCounts = append(recvCounts, bytes[peer][rank])
			}
			got := ranktest.Sentinels(len(want))
			require.NoError(t, g.AllToAllV(t.Context(), ibchan.Host(got), ibchan.Host(src), recvCounts, bytes[rank][:]))
			ranktest.RequireBytes(t, want, got, "dst")
		}
		counters, err := r.Counters()
		require.NoError(t, err)
		var posts uint64
		for _, ch := range counters.Channels {
			posts += ch.Posts
		}
		require.Equal(t, 5*slots[rank], posts)
	})
}

// The ranks expect more and less than they are sent, with a schedule and without.
func TestAllToAllVByLLComparesLengths(t *testing.T) {
	for _, c := range []struct{ sent, expected int }{{8, 9}, {9, 0}, {500, 8}, {8, 500}} {
		j, dst := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 2, Config: shallow}, 0), ranktest.Sentinels(c.expected)
		errs := j.all(func(b *ranktest.Bench) error {
			none := ibchan.Host([]byte{})
			if b.Comm.Rank() == 0 {
				return b.Group.AllToAllV(t.Context(), none, ibchan.Host(make([]byte, c.sent)), []int{0, 0}, []int{0, c.sent})
			}
			return b.Group.AllToAllV(t.Context(), ibchan.Host(dst), none, []int{c.expected, 0}, []int{0, 0})
		})
		require.ErrorIs(t, errs[1], ibchan.ErrMismatch, c)
		require.Equal(t, ranktest.Sentinels(c.expected), dst)
	}
}
