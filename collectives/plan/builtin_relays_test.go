package plan_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

func TestRelays(t *testing.T) {
	// Rank 0 is on a rail that the second host lacks.
	relay, err := plan.Relays(plan.Job{Ranks: 5, Hosts: []int{7, 7, 7, 9, 9}, Rails: []int{0, 1, 2, 2, 1}})
	require.NoError(t, err)
	require.Equal(t, []int{2, 3, 4, 1}, []int{relay(0, 3), relay(3, 3), relay(3, 0), relay(0, 0)})
	require.Equal(t, []int{-1, -1}, []int{relay(-1, 0), relay(0, 5)})

	for _, job := range []plan.Job{{Ranks: 2}, {Ranks: 2, Hosts: []int{0, 1}, Rails: []int{0}}} {
		_, err = plan.Relays(job)
		require.ErrorIs(t, err, plan.ErrInvalid)
	}
}
