package wait

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestYielderSleepsAfterASlowYield(t *testing.T) {
	var y Yielder
	defer y.Close()
	yields := 0
	slow := func() {
		yields++
		time.Sleep(hogTime)
	}
	y.Pause(slow)
	require.Equal(t, 1, yields)
	require.Greater(t, y.sleepUntil, hogMemory)

	y.sleepUntil += time.Hour // The test may be slow.
	require.Zero(t, testing.AllocsPerRun(10, func() { y.Pause(slow) }))
	require.Equal(t, 1, yields)

	y.sleepUntil = time.Since(epoch)
	y.Pause(slow)
	require.Equal(t, 2, yields)
}

func TestYielderShortensItsThreadsSliceUntilClosed(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	slice := func() time.Duration {
		attr, err := unix.SchedGetAttr(0, 0)
		require.NoError(t, err)
		return time.Duration(attr.Runtime)
	}
	usual := slice()
	if usual == 0 {
		t.Skip("needs Linux 6.12, for time slices by thread")
	}
	y := Yielder{Sleeps: true}
	y.Pause(func() { t.Error("it yielded") })
	require.Equal(t, 100*time.Microsecond, slice())
	y.Close()
	require.Equal(t, usual, slice())
}
