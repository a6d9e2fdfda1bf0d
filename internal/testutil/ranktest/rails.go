package ranktest

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
)

// ShuffledRails starts a job on host memory whose hosts have three ranks, one on each rail, but each host in another
// order. Pairs on different rails take tcp.
func ShuffledRails(t *testing.T, g ibchan.Geometry) []Rank {
	t.Helper()
	order := []int{0, 1, 2, 4, 5, 3, 8, 7, 6}
	cfg, _ := OnRails(ibchan.Config{Geometry: g}, 3)
	whole := Start(t, Job{Path: HostSim.Mixed(), Ranks: len(order), Config: WithFallback(cfg)})
	ranks := make([]Rank, len(order))
	require.NoError(t, errors.Join(All(whole, func(r Rank) error {
		key := slices.Index(order, r.Rank())
		comm, err := r.Split(t.Context(), 0, key)
		if err == nil {
			t.Cleanup(func() { _ = comm.Close() })
			ranks[key].Comm = comm
		}
		return err
	})...))
	require.Equal(t, []int{0, 1, 2, 1, 2, 0, 2, 1, 0}, ranks[0].Rails())
	return ranks
}

// RequireDataOnRails fails the test unless data has crossed between hosts, and only within rails.
func RequireDataOnRails(t *testing.T, ranks []Rank) {
	t.Helper()
	hosts, rails, crossed := ranks[0].Topology().Hosts, ranks[0].Rails(), false
	for rank, r := range ranks {
		counters, err := r.Counters()
		require.NoError(t, err)
		for _, c := range counters.Channels {
			if c.Bytes > 0 && hosts[c.Peer] != hosts[rank] {
				require.Equal(t, rails[rank], rails[c.Peer], "the rails of rank %d and rank %d, to which it sent %d bytes", rank, c.Peer, c.Bytes)
				crossed = true
			}
		}
	}
	require.True(t, crossed, "whether any data has left a host")
}
