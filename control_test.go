package ibchan

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan/internal/bootstrap"
)

// Rank 1 plays its part of a step, and goes once rank 0 has found the step to fail.
func TestStepThatFailsAsAPeerGoesNamesThePeer(t *testing.T) {
	ctx, reset := t.Context(), errors.New("connection reset")
	part, err := json.Marshal(outcomeOf(true, nil))
	require.NoError(t, err)
	for name, step := range map[string]struct {
		stay, play func(*Comm) error
	}{
		"pair": {
			func(c *Comm) error { _, err := swap(ctx, c, 1, true, reset); return err },
			func(c *Comm) error { _, err := c.trade(ctx, 0, part); return err },
		},
		"all": {
			func(c *Comm) error { _, err := poll(ctx, c, true, reset); return err },
			func(c *Comm) error { _, err := c.mesh.Exchange(ctx, part); return err },
		},
	} {
		t.Run(name, func(t *testing.T) {
			comms, err := Local(ctx, 2, Config{})
			require.NoError(t, err)
			var peer errgroup.Group
			peer.Go(func() error { return errors.Join(step.play(comms[1]), comms[1].Close()) })
			err = step.stay(comms[0])
			require.NoError(t, errors.Join(peer.Wait(), comms[0].Close()))
			require.ErrorIs(t, err, bootstrap.ErrLeft)
			require.False(t, isRefused(err))
		})
	}
}
