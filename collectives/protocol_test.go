package collectives_test

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/trace"
)

// On a GPU the calls reach each of the kernels, and each kernel records the protocol itself.
func TestTracesNameTheProtocol(t *testing.T) {
	const long = 600 << 10
	ranktest.Each(t, nvl, func(t *testing.T, path ranktest.Path) {
		var recorder trace.Recorder
		j := start(t, ranktest.Job{Path: path, Ranks: 2, Config: ibchan.Config{Profiler: &recorder, Geometry: ibchan.Geometry{Channels: 8}}}, long)
		j.run(t, ranktest.Trial{Count: 8})
		j.run(t, ranktest.Trial{Count: long})
		j.run(t, ranktest.Trial{Count: 8, Algorithm: collectives.Ring})
		j.run(t, ranktest.Trial{Collective: plan.AllReduce, Op: oracle.Sum, Count: long, Registered: true})
		j.run(t, ranktest.Trial{Count: 8, Algorithm: collectives.NVLS, Registered: true})
		j.must(t, func(b *ranktest.Bench) error {
			peer := 1 - b.Comm.Rank()
			return b.Group.SendRecv(t.Context(), collectives.Send(peer, b.Arena.Buffer(0, 16, ibchan.Uint8)), collectives.Recv(peer, b.Arena.Buffer(16, 16, ibchan.Uint8)))
		})
		require.NoError(t, cmp.Or(j.all(func(b *ranktest.Bench) error { return b.FlushEvents(t.Context()) })...))

		want := []string{"ll", "simple", "simple", "zero_copy", "zero_copy", "simple"}
		require.Len(t, recorder.Recording(), 2)
		for _, rank := range recorder.Recording() {
			var got []string
			for _, call := range rank.Calls {
				got = append(got, call.Protocol)
			}
			require.Equal(t, want, got)
		}
	})
}
