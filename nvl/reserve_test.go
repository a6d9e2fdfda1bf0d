package nvl

import (
	"fmt"
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestReserveStopsWhenOthersTakeTheRoom(t *testing.T) {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	f := os.NewFile(uintptr(fd), "test")
	defer func() { require.NoError(t, f.Close()) }()
	var asked []int
	err = reserve(f, 3*recheckStep, func(n int) error {
		if asked = append(asked, n); len(asked) == 2 {
			return fmt.Errorf("%w: taken meanwhile", unix.ENOMEM)
		}
		return nil
	})
	require.ErrorIs(t, err, unix.ENOMEM)
	require.Equal(t, []int{3 * recheckStep, 2 * recheckStep}, asked)
	info, err := f.Stat()
	require.NoError(t, err)
	require.EqualValues(t, recheckStep, info.Size())
}

func TestSmallAllocationsShareALookAtTheRoom(t *testing.T) {
	host := func(mib int) fstest.MapFS {
		return fstest.MapFS{"proc/meminfo": {Data: fmt.Appendf(nil, "MemAvailable: %d kB\n", mib<<10)}}
	}
	for room, unchecked := range map[int]int{1: 0, 5: 4, 1000: 32} {
		var a allowance
		require.NoError(t, a.check(host(room), 1<<20))
		for range unchecked {
			require.NoError(t, a.check(host(0), 1<<20), "it looked again, with %d MiB", room)
		}
		for range 2 {
			require.ErrorIs(t, a.check(host(0), 1<<20), unix.ENOMEM, "with %d MiB", room)
		}
	}
}
