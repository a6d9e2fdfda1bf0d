package endpoint

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The least slot ends where its mapping does, and its words are odd, which takes the probe furthest.
func TestCacheProbeKeepsToItsSlot(t *testing.T) {
	const slotBytes = 4 << 10
	page := unix.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	require.NoError(t, unix.Mprotect(memory[page:], unix.PROT_NONE))
	slot := memory[page-slotBytes : page]
	for i := range slot {
		slot[i] = byte(rand.Uint32()) | 1
	}
	want := slices.Clone(slot)

	var p cacheProbe
	for i := range 2 * probeBytes / slotBytes {
		p.observe(slot)
		require.Equal(t, probeBytes-i*slotBytes%probeBytes, p.due)
	}
	require.Equal(t, want, slot)
}
