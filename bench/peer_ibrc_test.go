package bench

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/ib/tcp"
)

func onSim(transport ibchan.Transport, memory ibchan.Memory) ibchan.Config {
	return ibchan.Config{Transport: transport, Memory: memory, NIC: sim.New(sim.Config{}), Geometry: ibchan.Geometry{Channels: 2}}
}

// beside is job with the peer ibrc.
func beside(t *testing.T, ours, theirs ibchan.Config, collective Collective, set func(*runner)) (*Report, error) {
	t.Helper()
	comms, peers := connect(t, ours), connect(t, theirs)
	return jobOn(t, comms, small(collective), func(r *runner) {
		r.Peer, r.PeerComm = "ibrc", peers[r.comm.Rank()]
		set(r)
	})
}

func TestCountersAreWhatTheNICsSaw(t *testing.T) {
	ours, theirs := onSim(ibchan.IBGDA, ibchan.HostMemory), onSim(ibchan.IBRC, ibchan.HostMemory)
	model := mlx5.NewModel(ours.NIC)
	ours.NIC = model
	report, err := beside(t, ours, theirs, Signal, func(r *runner) { r.Iters = 100 })
	require.NoError(t, err)
	assert.Equal(t, &Counters{WQEs: model.Stats().WQEs}, report.Counters)
	assert.Greater(t, report.Counters.WQEs, uint64(2*100))
	// Each descriptor has a signal, but for the checked put of each rank.
	assert.Equal(t, &Counters{Descriptors: theirs.NIC.(*sim.Fabric).Stats().FetchAdds + 3}, report.PeerCounters)
	assert.Greater(t, report.PeerCounters.Descriptors, uint64(2*100))
}

func TestIBRCPeerIsChecked(t *testing.T) {
	onEachMemory(t, func(t *testing.T, memory ibchan.Memory) {
		for collective, want := range map[Collective]int{ReduceScatter: 2, AllGather: 2, Put: 1, Signal: 1} {
			report, err := beside(t, onSim(ibchan.IBGDA, memory), onSim(ibchan.IBRC, memory), collective, func(r *runner) {
				if r.comm.Rank() == 2 {
					r.tamper = func(r *runner) { spoil(r, r.theirs[0]) }
				}
			})
			require.ErrorIs(t, err, ErrWrong)
			assert.Regexp(t, `: 0 elements from ibchan and \d from ibrc`, err.Error())
			require.NotEmpty(t, report.Rows)
			for _, row := range report.Rows {
				assert.Equal(t, want, *row.PeerWrong, collective)
			}
		}
	})
}

// Rank 0 waits for rank 1 on the second communicator.
func TestFailureEndsBothCommunicators(t *testing.T) {
	var peer *ibchan.Comm
	report, err := beside(t, onSim(ibchan.IBGDA, ibchan.HostMemory), onSim(ibchan.IBRC, ibchan.HostMemory), Signal, func(r *runner) {
		if r.comm.Rank() == 1 {
			peer = r.PeerComm
			r.tamper = func(r *runner) {
				r.theirs[0].timed = func(context.Context, shape, int) (time.Duration, error) { return 0, errors.New("out of luck") }
			}
		}
	})
	require.ErrorContains(t, err, "out of luck")
	require.ErrorIs(t, peer.Err(), ibchan.ErrAborted)
	assert.Nil(t, report.Counters)
}

func TestUnfairPeersAreRefused(t *testing.T) {
	ibgda, ibrc := onSim(ibchan.IBGDA, ibchan.HostMemory), onSim(ibchan.IBRC, ibchan.HostMemory)
	onTCP, deeper := ibrc, ibrc
	onTCP.NIC, deeper.Geometry.QueueDepth = tcp.Fabric{}, 128
	same := func(*runner) {}
	for _, c := range []struct {
		ours, theirs ibchan.Config
		set          func(*runner)
		want         string
	}{
		{ibrc, ibrc, same, "but the transport is ibrc"},
		{ibgda, ibgda, same, "not ibgda, sim and host"},
		{ibgda, onTCP, same, "not ibrc, tcp and host"},
		{ibgda, deeper, same, "geometry"},
		{ibgda, ibrc, func(r *runner) { r.PeerComm = nil }, "PeerComm must be set"},
		{ibgda, ibrc, func(r *runner) { r.Peer = "" }, "and only then"},
		{ibgda, ibrc, func(r *runner) { r.PeerComm = new(ibchan.Comm) }, "rank, size and GPU"},
	} {
		c.ours.NIC = sim.New(sim.Config{})
		_, err := beside(t, c.ours, c.theirs, Put, c.set)
		require.ErrorIs(t, err, ErrOptions, c.want)
		assert.ErrorContains(t, err, c.want)
	}
}
