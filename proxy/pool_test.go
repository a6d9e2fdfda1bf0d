package proxy_test

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

func TestAddedNICsServeNewQueues(t *testing.T) {
	first, second := sim.New(sim.Config{}), sim.New(sim.Config{NICs: 2})
	a, b := newRank(t, first, 0, proxy.Config{Workers: 2}), newRank(t, first, 1, proxy.Config{})
	older := connect(a, b, proxy.QueueConfig{Depth: 4})
	for _, r := range []*rank{a, b} {
		nics, err := second.Open(t.Context(), ib.Member{Rank: r.id})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, errors.Join(r.Close(), nics[0].Close(), nics[1].Close())) })

		// A failure adds none of the NICs.
		closed, err := first.Open(t.Context(), ib.Member{Rank: r.id})
		require.NoError(t, errors.Join(err, closed[0].Close()))
		_, err = r.AddNICs([]ib.NIC{nics[0], closed[0]})
		require.ErrorContains(t, err, "create a completion queue on NIC sim0")

		number, err := r.AddNICs(nics)
		require.NoError(t, err)
		require.Equal(t, 1, number)
		for _, nic := range nics {
			region, err := nic.Register(ib.Buffer{Host: r.mem}, ib.RemoteAtomic)
			require.NoError(t, err)
			r.regions = append(r.regions, region)
		}
	}
	newer := connect(a, b, proxy.QueueConfig{Depth: 4, Worker: 1, Routes: []ib.Route{{NIC: 2}}})
	older.post(put{add: 3})
	newer.post(put{counter: 1, add: 5})
	older.flush()
	newer.flush()
	require.Equal(t, []uint64{3, 5, 1, 1}, []uint64{b.counter(0), b.counter(1), first.Stats().FetchAdds, second.Stats().FetchAdds})

	require.NoError(t, a.Close())
	nics, err := first.Open(t.Context(), ib.Member{})
	require.NoError(t, err)
	_, err = a.AddNICs(nics)
	require.ErrorIs(t, err, os.ErrClosed)
}
