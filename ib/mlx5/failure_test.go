package mlx5_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
)

func TestInjectedFailure(t *testing.T) {
	for status, code := range map[ib.Status]uint8{
		1: 0x01, 2: 0x02, 4: 0x04, 5: 0x05, 6: 0x06, 7: 0x10, 8: 0x11, 9: 0x12, 10: 0x13, 11: 0x14, 12: 0x15, 13: 0x16, 16: 0x22, 21: 0xff,
	} {
		t.Run(fmt.Sprint(uint8(status)), func(t *testing.T) {
			network := sim.New(sim.Config{Seed: uint64(status), Reorder: true})
			r := newRig(t, network)
			o := r.connect(8)
			network.Fail(0, 1, ib.Success)
			network.Fail(0, 1, ib.Success)
			network.Fail(0, 1, status)
			w := []wqe{o.add(1).signaled(), o.add(1), o.nop(), o.write(0, 0, 8), o.nop(), o.add(10), o.inline(0, []byte{1}).signaled()}
			o.post(w...)
			o.expect(w[0].ends(0), w[3].ends(code), w[4].ends(flushed), w[5].ends(flushed), w[6].ends(flushed))
			require.EqualValues(t, 2, r.count())
			o.requireBroken(fmt.Sprintf("WQE %#04x failed: %v", w[3].index, status))
			require.Zero(t, r.model.Stats().Violations)
			require.ErrorIs(t, mlx5.Syndrome{Code: code}, status)
		})
	}
}

func TestPeerRefuses(t *testing.T) {
	onEachFabric(t, func(r *rig) {
		o := r.connect(4)
		w := o.write(size-7, 0, 8)
		o.post(w)
		o.expect(w.ends(0x13))
		o.requireBroken("the peer refused")

		o = r.connect(4)
		w = o.add(1)
		w.remote(r.counter, 4)
		o.post(w)
		o.expect(w.ends(0x12))

		o = r.connect(4)
		require.NoError(r, o.far.Close())
		local, w := o.nop().signaled(), o.add(1)
		o.post(local, w)
		o.expect(local.ends(0), w.ends(0x15))
		require.Zero(r, r.model.Stats().Violations)
	})
}

// The violation is found first, but the failure is of an earlier WQE.
func TestFailureAheadOfViolation(t *testing.T) {
	network := sim.New(sim.Config{})
	r := newRig(t, network)
	o, resume := r.connect(4), network.Stall(1)
	network.Fail(0, 1, ib.RetriesExceeded)
	first, bad := o.add(1), o.write(0, 0, 0)
	o.post(first, bad)
	o.expectNoMore()
	require.EqualValues(t, 1, r.model.Stats().Violations)
	resume()
	o.expect(first.ends(0x15), bad.ends(flushed))
	o.requireBroken("transport retries exceeded")
}

func TestInnerPostFails(t *testing.T) {
	r := newRig(t, &spy{Fabric: sim.New(sim.Config{}), post: func([]ib.WorkRequest) error { return errors.New("out of order") }})
	o := r.connect(4)
	local, first, second := o.nop().signaled(), o.add(1), o.add(1)
	o.post(local, first, second)
	o.expect(local.ends(0), first.ends(0x02), second.ends(flushed))
	o.requireBroken("out of order")
}

func TestSyndromeText(t *testing.T) {
	require.EqualError(t, mlx5.Syndrome{Code: 0x15, Vendor: 0x81},
		"transport retries exceeded: the peer or the link is down (syndrome 0x15, vendor 0x81)")
	require.EqualError(t, mlx5.Syndrome{}, "the NIC failed for an unknown reason (syndrome 0x00, vendor 0x00)")
	require.NotErrorIs(t, mlx5.Syndrome{}, ib.Success)
}
