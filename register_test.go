package ibchan_test

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func allocated(t *testing.T, alloc func(int) (*gpu.Memory, error), n int) *gpu.Memory {
	t.Helper()
	memory, err := alloc(n)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, memory.Close()) })
	return memory
}

// mappedPart reads a peer's part of a window where this rank's kernels would find it.
func mappedPart(t *testing.T, w *channel.Window, peer int) string {
	t.Helper()
	read := func(address []byte, offset, n int) []byte {
		data := ranktest.Sentinels(n)
		span := gpu.Span{Device: w.Span().Device, Ptr: gpu.Ptr(binary.NativeEndian.Uint64(address)) + gpu.Ptr(offset), Len: n}
		require.NoError(t, span.Read(data))
		return data
	}
	return string(read(read(gpu.Arg(new(w.Handle())), 8*peer, 8), 0, w.Len()))
}

func TestRegisterSharesTheCallersMemory(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2, Multicast: []int{0, 1}}) {
		return
	}
	ranks, texts := mustConnect(t, byExchange(t, 2, ranktest.GPUNVL.Config(small))), []string{"zero", "one!"}
	memory, windows := make([]*gpu.Memory, 2), make([]*channel.Window, 2)
	for i, r := range ranks {
		memory[i] = allocated(t, r.Device().AllocShared, 4)
		require.NoError(t, memory[i].Write([]byte(texts[i])))
	}
	require.Equal(t, []error{nil, nil}, ranktest.All(ranks, func(r ranktest.Rank) (err error) {
		windows[r.Rank()], err = r.Register(t.Context(), memory[r.Rank()])
		return err
	}))
	for i, w := range windows {
		require.Equal(t, memory[i].Span, w.Span())
		require.Equal(t, texts[1-i], mappedPart(t, w, 1-i))
		require.False(t, w.HasMulticast())
	}
	require.NoError(t, windows[0].Close())
	require.NoError(t, memory[0].Write([]byte("kept")))
	require.Equal(t, "kept", mappedPart(t, windows[1], 0))
}

func TestRegisterRefuses(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
		return
	}
	ranks := mustConnect(t, byExchange(t, 2, ranktest.GPUNVL.Config(small)))
	mine := ranks[0].Device()
	closed := allocated(t, mine.AllocShared, 8)
	require.NoError(t, closed.Close())
	for _, c := range []struct {
		memory *gpu.Memory
		text   string
	}{
		{nil, "not of this rank's GPU"},
		{allocated(t, ranks[1].Device().AllocShared, 8), "not of this rank's GPU"},
		{allocated(t, mine.Alloc, 8), "use AllocShared"},
		{allocated(t, mine.AllocShared, 0), "at least one byte"},
		{closed, "closed"},
	} {
		_, err := ranks[0].Register(t.Context(), c.memory)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, c.text)
	}
	_, err := mustConnect(t, byExchange(t, 1, small))[0].Register(t.Context(), closed)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "uses host memory")

	memory := []*gpu.Memory{allocated(t, mine.AllocShared, 8), allocated(t, ranks[1].Device().AllocShared, 9)}
	for _, err := range ranktest.All(ranks, func(r ranktest.Rank) error {
		_, err := r.Register(t.Context(), memory[r.Rank()])
		return err
	}) {
		ranktest.RequireError(t, err, ibchan.ErrMismatch, "the size is")
	}
}

func TestRegisterBufferChecksTheSpan(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
		return
	}
	ranks := mustConnect(t, byExchange(t, 2, ranktest.GPUNVL.Config(small)))
	span := allocated(t, ranks[0].Device().Alloc, 8).Span
	_, err := ranks[1].RegisterBuffer(span)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "not of this rank's GPU")
	_, err = ranks[0].RegisterBuffer(gpu.Span{Device: span.Device, Ptr: span.Ptr, Len: 9})
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "past its allocation")

	// Registering cannot help these jobs, and is no error there.
	for _, cfg := range []ibchan.Config{small, ranktest.GPUTCP.Config(small)} {
		r, err := mustConnect(t, byExchange(t, 2, cfg))[0].RegisterBuffer(span)
		require.NoError(t, err)
		require.NoError(t, r.Close())
	}
}
