//go:build cgo

package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

func TestOutgrownScratchIsFreedBehindItsKernelsAndGraphs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	base, err := ibchan.Connect(t.Context(), ibchan.Config{Size: 1, Memory: ibchan.GPUMemory})
	require.NoError(t, err)
	c, gate := &comm{Comm: base}, gputest.Gate(t, base.Device())
	stream, err := c.Device().NewStream()
	require.NoError(t, err)
	launch := func() error {
		return c.Launch(gate, gpu.Launch{Blocks: 1, Threads: 1, Stream: stream, Independent: true}, []byte{0})
	}
	grow := func(n int) (isFreed func() bool) {
		c.enqueuing.Lock()
		err := c.reserve(n)
		span := c.scratch.Span
		c.endEnqueue(&err)
		require.NoError(t, err)
		return func() bool { return c.Device().Check(span.Ptr, span.Len) != nil }
	}

	first := grow(2 << 20)
	require.NoError(t, launch())
	second := grow(4 << 20)
	require.Never(t, first, 50*time.Millisecond, time.Millisecond, "a kernel is running")
	gputest.OpenGate(0)
	require.Eventually(t, first, 5*time.Second, time.Millisecond)

	graph, err := stream.Capture(launch)
	require.NoError(t, err)
	third := grow(8 << 20)
	require.Never(t, second, 50*time.Millisecond, time.Millisecond, "a graph exists")
	require.NoError(t, graph.Close())
	require.Eventually(t, second, 5*time.Second, time.Millisecond)

	require.False(t, third())
	require.NoError(t, c.Close())
	require.Eventually(t, third, 5*time.Second, time.Millisecond)
	require.NoError(t, stream.Close())
}
