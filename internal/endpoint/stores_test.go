package endpoint

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/internal/reduce"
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
	for i := range 9 {
		require.Equal(t, i%4 == 0, p.observe(slot, 4*slotBytes), "slot %d", i)
	}
	require.Equal(t, want, slot)
}

func TestOutputsStayInACacheThatPeersShare(t *testing.T) {
	s := NewSet(&Rank{Links: make([]atomic.Pointer[Link], 4)})
	for _, c := range []struct {
		peer          int
		shared        bool
		longestCached int
	}{
		{1, false, 2<<20 - 1},
		{1, true, 8 << 20},
		{1, true, 8 << 20},
		{2, true, (16 << 20) / 3},
		{3, true, 4 << 20},
		{1, false, (16 << 20) / 3},
		{2, false, 8 << 20},
		{3, false, 2<<20 - 1},
	} {
		s.peers[c.peer].CompareAndSwap(nil, new(ends))
		s.peers[c.peer].Load().sharesCache.Store(c.shared)
		require.Equal(t, reduce.Cached, s.OutputStores(c.longestCached), "%+v", c)
		require.Equal(t, reduce.Streamed, s.OutputStores(c.longestCached+1), "%+v", c)
	}
}
