package channel_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// Every atomic arrives two or three times, on six lanes. No counter may get ahead of what was sent, or fall back.
func TestRepeatedSignalsDoNoHarm(t *testing.T) {
	ranktest.Each(t, []ranktest.Path{ranktest.HostSim, ranktest.HostGDADirect}, testRepeatedSignals)
}

func testRepeatedSignals(t *testing.T, path ranktest.Path) {
	g := small.Geometry
	g.QPsPerConnection = 3
	job, fabric := onSim(2, g, sim.Config{Seed: 1, NICs: 2, Reorder: true, RepeatAtomics: true})
	job.Path = path
	if path.Transport == ibchan.IBGDA {
		job.Config.NIC = mlx5.NewModel(fabric)
	}
	ranks, ctx := ranktest.Start(t, job), t.Context()
	to, _ := ranks[0].Ends(t, 1, 1)
	_, from := ranks[1].Ends(t, 0, 1)
	for round := range byte(20) {
		// The ring takes as many slots as it has, and no more, however many credits were repeated.
		for i := range byte(depth) {
			require.NoError(t, to.Send(ctx, []byte{round, i}))
		}
		require.NoError(t, errors.Join(to.Signal(ctx), to.Flush(ctx)))
		require.False(t, to.CanSend().Holds())

		require.NoError(t, from.Wait(ctx, 1))
		require.False(t, from.CanWait().Holds())
		for i := range byte(depth) {
			got := ranktest.Sentinels(2)
			require.NoError(t, from.Recv(ctx, got))
			require.Equal(t, []byte{round, i}, got)
		}
		require.False(t, from.CanRecv().Holds())

		// A fingerprint that was taken early would be that of an older call.
		require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
			agreement, err := r.Agree(ctx, &channel.Call{Collective: "repeat", Count: int(round)})
			if err != nil {
				return err
			}
			return agreement.End(ctx)
		})...))
	}
	require.Equal(t, path.Transport, ranks[0].Paths()[0].Transport)
}
