package ibchan

import (
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

type closeCounter struct{ atomic.Int32 }

func (c *closeCounter) Close() error {
	c.Add(1)
	return nil
}

func TestFreeingNeverHoldsUpALaunch(t *testing.T) {
	r, memory := registry{live: make(map[*kernels]io.Closer)}, new(closeCounter)
	r.launching.RLock() // A launch that is blocked in the driver.
	require.NoError(t, r.free(memory))
	time.Sleep(3 * reclaimEvery)
	require.Zero(t, memory.Load())
	require.Eventually(t, r.launching.TryRLock, 10*time.Second, time.Millisecond, "another launch must get through")

	r.launching.RUnlock()
	r.launching.RUnlock()
	require.Eventually(t, func() bool { return memory.Load() == 1 }, 10*time.Second, time.Millisecond)
}
