package collectives_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/reduce"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

const streamedBytes = 2 << 20

func TestOnlyWhatTheCoreWillNotReadIsStreamed(t *testing.T) {
	// Rank 0 maps rank 1, and reaches rank 2 through a NIC.
	cfg := ibchan.Config{HostOf: ranktest.HostsOf(2)}
	group := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 3, Config: cfg}, 0).benches[0].Group
	var slot []plan.Operand
	if reduce.ForPeer(streamedBytes) == reduce.Streamed { // That depends on the processor.
		slot = []plan.Operand{{Place: plan.Slot, Rank: 1}}
	}
	large := ibchan.Host(make([]byte, streamedBytes))
	for _, c := range []struct {
		name           string
		inPlace        bool
		outputs, slots int // The last outputs of the plan's are streamed.
		chunks         int
	}{
		{"all_gather/direct", false, 3, 1, 3},
		{"all_gather/direct", true, 3, 1, 3},
		{"reduce_scatter/direct", false, 1, 1, 1},
		{"reduce_scatter/direct", true, 0, 1, 1},
		{"all_reduce/two_shot", false, 2, 2, 3}, // It sends its own chunk on.
	} {
		t.Run(fmt.Sprint(c.name, "/", c.inPlace), func(t *testing.T) {
			p, err := plan.Builtin(c.name, plan.Job{Ranks: 3})
			require.NoError(t, err)
			program, err := group.Load(t.Context(), p)
			require.NoError(t, err)
			var want []plan.Operand
			for range c.slots {
				want = append(want, slot...)
			}
			require.ElementsMatch(t, want, program.Streamed(large.Slice(1, streamedBytes-1), c.inPlace, 4096))
			for chunk := c.chunks - c.outputs; chunk < c.chunks; chunk++ {
				want = append(want, plan.Out(chunk))
			}
			require.ElementsMatch(t, want, program.Streamed(large, c.inPlace, 4096))
			require.Empty(t, program.Streamed(large.Slice(0, 4095), c.inPlace, 4095))
		})
	}
}

func TestResultsThatAreStreamed(t *testing.T) {
	all := methods(collectives.Direct, collectives.Ring, collectives.OneShot, collectives.TwoShot, collectives.ZeroCopy)
	const size = 8<<20 + 8 // That is streamed even if the ranks share a cache.
	sweep(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 2}, size, all, func(m method, d *dealer) []ranktest.Trial {
		trial := d.deal(m, bytesOf(size))
		trial.InPlace = false
		return []ranktest.Trial{trial}
	})
}
