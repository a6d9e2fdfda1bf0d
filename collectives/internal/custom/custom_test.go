package custom_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// Under the C library, a rank that the program aborts leaves without failing the others.
func TestAFailedCallFailsPeersAndIsNoRefusal(t *testing.T) {
	job := ranktest.Job{Path: ranktest.HostNVL, Ranks: 2}
	private.OptionsOf(&job.Config).LossIsLeave = true
	ranks := ranktest.Start(t, job)
	refusal := fmt.Errorf("%w: the end is in use", ibchan.ErrInvalid)
	require.ErrorIs(t, custom.FailUnlessRefused(ranks[0].Comm, refusal), ibchan.ErrInvalid)
	require.NoError(t, ranks[0].Err())

	err := custom.Fail(ranks[0].Comm, refusal)
	ranktest.RequireError(t, err, ibchan.ErrAborted, "the end is in use")
	require.NotErrorIs(t, err, ibchan.ErrInvalid)
	require.ErrorContains(t, ranks[1].Failure(t), "the end is in use")
}

func TestRelays(t *testing.T) {
	for name, c := range map[string]struct{ hosts, rails, onFirstHost []int }{
		"by position":       {[]int{0, 1, 0, 1}, nil, []int{0, 0, 2, 2}},
		"in turn":           {[]int{0, 0, 1, 1, 1, 2}, nil, []int{0, 1, 0, 1, 0, 1}},
		"by rail":           {[]int{0, 0, 1, 1}, []int{0, 1, 1, 0}, []int{0, 1, 1, 0}},
		"two ranks a rail":  {[]int{0, 0, 0, 1, 1, 1}, []int{0, 0, 1, 1, 0, 0}, []int{0, 1, 2, 2, 0, 1}},
		"a rail is missing": {[]int{0, 0, 1, 1, 1}, []int{0, 1, 1, 2, 0}, []int{0, 1, 1, 1, 0}},
	} {
		l := custom.NewLayout(c.hosts, c.rails)
		for owner, want := range c.onFirstHost {
			require.Equal(t, want, l.Relay(0, owner), "%s: rank %d", name, owner)
			require.Equal(t, owner, l.Relay(c.hosts[owner], owner), name)
		}
	}
}
