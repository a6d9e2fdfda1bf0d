package rdmatest

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// With the link cut, a device reaches only itself, and so each is a rail that both hosts have. No NIC is named, so tcp is at hand.
func TestRDMASendRecvBetweenRails(t *testing.T) {
	const n = 300 << 10
	for _, p := range ports {
		command(t, "tc", "qdisc", "add", "dev", p.link, "root", "netem", "loss", "100%")
		t.Cleanup(func() { command(t, "tc", "qdisc", "del", "dev", p.link, "root") })
	}
	cfg := ibchan.Config{Geometry: small, HostOf: ranktest.HostsOf(2)}
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.Path{Memory: ibchan.HostMemory}, Ranks: 4, Config: cfg})
	windows, since := ranktest.Windows(t, ranks, 2*n), meter(t)

	// Ranks 0 and 3 are a pair, and so are 1 and 2. The first of each borrows.
	require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
		group, err := collectives.New(r.Comm)
		if err != nil {
			return err
		}
		peer, got := 3-r.Rank(), ranktest.Sentinels(n)
		err = group.SendRecv(t.Context(),
			collectives.Send(peer, ibchan.Host(ranktest.PatternOf(r.Rank()).Bytes(n))), collectives.Recv(peer, ibchan.Host(got)))
		return errors.Join(err, ranktest.CompareBytes(ranktest.PatternOf(peer).Bytes(n), got))
	})...))
	for _, carried := range since() {
		require.GreaterOrEqual(t, carried.Sent, 2*n/4096, "each device carries one pair")
	}
	for rank, device := range []string{"rxe1:1", "rxe0:1", "rxe0:1", "rxe1:1"} {
		paths := ranks[rank].Paths()
		path := paths[slices.IndexFunc(paths, func(p ibchan.Path) bool { return p.Peer == 3-rank })]
		require.Equal(t, []string{"verbs", device}, append([]string{path.NIC}, path.NICs...))

		from, to := ranktest.WindowArena(t, windows[rank]), ranktest.WindowArena(t, windows[3-rank])
		from.WritePattern(0, n, ranktest.PatternOf(4+rank), 0)
		to.WriteSentinels(n, n)
		sender, _ := ranks[rank].Ends(t, 3-rank, 0)
		require.NoError(t, errors.Join(sender.Put(t.Context(), windows[rank].Slice(n, n), windows[rank].Slice(0, n)), sender.Flush(t.Context())))
		to.RequirePattern(n, n, ranktest.PatternOf(4+rank), 0)
	}
}
