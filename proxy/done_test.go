package proxy_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

func reportingPair(t *testing.T, fabric ib.Fabric) (a, b *rank, reports chan proxy.Done) {
	reports = make(chan proxy.Done, 1000)
	return newRank(t, fabric, 0, proxy.Config{OnDone: func(d proxy.Done) { reports <- d }}), newRank(t, fabric, 1, proxy.Config{}), reports
}

func TestOnDoneTellsOfEachDescriptor(t *testing.T) {
	eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
		const descriptors = 100
		a, b, reports := reportingPair(t, fabric)
		l := connect(a, b, proxy.QueueConfig{Depth: 4, Origin: math.MaxUint64 - 10, Routes: []ib.Route{{Channel: 5}, {Channel: 6, Index: 1}}})
		// Writes of many pieces, lone signals and empty descriptors.
		putOf := func(i int) put { return put{bytes: i % 3 * 7 * i, add: uint64(i % 2), lane: i % 5 % 2} }
		var posted [descriptors]time.Time
		for i := range posted {
			posted[i] = time.Now()
			l.post(putOf(i))
		}
		l.flush()
		require.Len(t, reports, descriptors)
		for i := range posted {
			got, p := <-reports, putOf(i)
			require.Equal(t, proxy.Done{Peer: 1, Channel: 5 + p.lane, Bytes: uint64(p.bytes), Taken: got.Taken}, got)
			require.WithinRange(t, got.Taken, posted[i], time.Now())
		}
	})
}

func TestOnDoneWaitsForTheEffect(t *testing.T) {
	fabric := sim.New(sim.Config{})
	a, b, reports := reportingPair(t, fabric)
	l := connect(a, b, proxy.QueueConfig{Depth: 4})
	resume := fabric.Stall(1)
	l.post(put{bytes: 8})
	await(t, "the descriptor to be taken", func() bool { return a.Stats().Descriptors == 1 })
	a.settle()
	require.Empty(t, reports)
	resumed := time.Now()
	resume()
	l.flush()
	require.Len(t, reports, 1)
	require.True(t, (<-reports).Taken.Before(resumed))

	bad := l.descriptor(put{bytes: 8})
	bad.RemoteKey++
	require.True(t, l.TryPost(&bad))
	require.Equal(t, 1, a.nextError().Peer)
	require.Empty(t, reports)
}
