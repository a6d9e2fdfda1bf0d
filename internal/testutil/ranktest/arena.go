package ranktest

import (
	"bytes"
	"cmp"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// Sentinel fills outputs and guards before a call.
const Sentinel = 0xa5

// largeBytes is where host arenas leave Go's heap, so as to be freed at once.
const largeBytes = 64 << 20

// An Arena is a rank's buffer memory, of its communicator's kind.
type Arena struct {
	t     testing.TB
	host  []byte
	span  gpu.Span
	bytes int
}

// NewArena returns n bytes, aligned to 16, for the rest of the test.
func (r Rank) NewArena(t testing.TB, n int) Arena {
	t.Helper()
	if r.Device() == nil && n < largeBytes {
		return Arena{t: t, host: make([]byte, max(n, 32)), bytes: n}
	}
	if r.Device() == nil {
		host, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Munmap(host)) })
		_ = unix.Madvise(host, unix.MADV_HUGEPAGE) // It only saves time.
		return Arena{t: t, host: host, bytes: n}
	}
	memory, err := r.Device().AllocShared(n)
	require.NoError(t, err)
	// Freeing can hold up the copies that other ranks' kernels are waiting for.
	owner := cmp.Or(r.job, t)
	owner.Cleanup(func() { require.NoError(owner, memory.Close()) })
	return Arena{t: t, span: memory.Span, bytes: n}
}

// WindowArena returns this rank's part of a window.
func WindowArena(t testing.TB, w *channel.Window) Arena {
	return Arena{t: t, host: w.Bytes(), span: w.Span()}
}

// Buffer returns n bytes at an offset.
func (a Arena) Buffer(offset, n int, typ ibchan.DataType) ibchan.Buffer {
	if a.host != nil {
		return ibchan.HostBytes(a.host[offset:offset+n], typ)
	}
	return ibchan.GPUBytes(a.span.Slice(offset, n).Ptr, n, typ)
}

// Span returns an arena of GPU memory whole.
func (a Arena) Span() gpu.Span { return a.span }

// Write copies p to an offset.
func (a Arena) Write(offset int, p []byte) {
	a.t.Helper()
	if a.host != nil {
		copy(a.host[offset:offset+len(p)], p)
		return
	}
	require.NoError(a.t, a.span.Slice(offset, len(p)).Write(p))
}

// Read returns the n bytes at an offset, valid until the arena next changes.
func (a Arena) Read(offset, n int) []byte {
	a.t.Helper()
	if a.host != nil {
		return a.host[offset : offset+n]
	}
	p := make([]byte, n)
	require.NoError(a.t, a.span.Slice(offset, n).Read(p))
	return p
}

// Sentinels returns n bytes of [Sentinel].
func Sentinels(n int) []byte { return bytes.Repeat([]byte{Sentinel}, n) }

// CompareBytes says where got first differs from want, without printing either in full.
func CompareBytes(want, got []byte) error {
	if bytes.Equal(want, got) {
		return nil
	}
	if len(want) != len(got) {
		return fmt.Errorf("%d bytes, want %d", len(got), len(want))
	}
	first, last, wrong := len(want), 0, 0
	for i := range want {
		if want[i] != got[i] {
			first, last, wrong = min(first, i), i, wrong+1
		}
	}
	end := min(first+16, len(want))
	return fmt.Errorf("%d of %d bytes are wrong, from byte %d to %d: got %x, want %x", wrong, len(want), first, last, got[first:end], want[first:end])
}

// RequireBytes fails the test if CompareBytes does.
func RequireBytes(t testing.TB, want, got []byte, what string) {
	t.Helper()
	if err := CompareBytes(want, got); err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}
