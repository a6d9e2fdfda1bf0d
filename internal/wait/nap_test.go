package wait_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/wait"
)

func TestNapsGrowWithIdleness(t *testing.T) {
	const ms = time.Millisecond
	for idle, want := range map[time.Duration]time.Duration{
		0: 5 * ms, 199 * ms: 5 * ms, 200 * ms: 25 * ms / 4, 1599 * ms: 25 * ms, 1600 * ms: 50 * ms, time.Hour: 100 * ms,
	} {
		require.Equal(t, want, wait.Nap(idle, 5*ms), "after %v", idle)
	}
}
