package moe

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// It is then the window that refuses a Config for which no GPU has room.
func TestTablesOfRoutesTakeNoHostMemory(t *testing.T) {
	const tokens, topK, address = 1 << 26, 8, 1 << 40
	s, err := Config{Experts: 3, TopK: topK, Hidden: 8, MaxTokens: tokens}.shape(1)
	require.NoError(t, err)
	comm := ranktest.Start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 1})[0].Comm
	x := gpuExecutor{engine: &engine{comm: comm, shape: s, schedule: newJob(custom.NewLayout([]int{0}, nil)).schedule(0)}}
	laid, at := x.layOut(address), &x.args.tables
	require.Less(t, len(laid.bytes), 4096)
	require.GreaterOrEqual(t, at.routes, address+gpu.Ptr(len(laid.bytes)))
	require.GreaterOrEqual(t, at.indexes, at.routes+16+8*tokens*topK)
	require.GreaterOrEqual(t, at.bases, at.indexes+4*tokens*topK)
	require.Equal(t, address+gpu.Ptr(laid.size), at.bases+4*3)
}
