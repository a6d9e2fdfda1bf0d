package collectives

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFlowsGetWarpsByTheirWeights(t *testing.T) {
	var a transferArgs
	a.assignFlows([]int{600, 100, 100, 10, 10, 780}, 3, transferWarps)
	require.Equal(t, []uint32{0, 1, 2, 3, 6}, a.firstFlow[:a.groups+1])
	require.Equal(t, []uint8{0, 6, 7, 8, 16}, a.firstWarp[:a.groups+1])
}

func TestEveryFlowAndWarpHasOneGroup(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		weights := make([]int, random.IntN(70))
		spread := 1 << random.IntN(40)
		for i := range weights {
			weights[i] = flowWeight/2 + random.IntN(spread)
		}
		sends := random.IntN(len(weights) + 1)
		var a transferArgs
		a.assignFlows(weights, sends, transferWarps)

		flows, warps := a.firstFlow[:a.groups+1], a.firstWarp[:a.groups+1]
		require.Equal(t, []int{len(weights), transferWarps}, []int{int(flows[a.groups]), int(warps[a.groups])}, weights)
		require.True(t, slices.IsSorted(flows) && slices.Contains(flows, uint32(sends)), "a group both sends and receives: %v", weights)
		for group := range uint8(a.groups) {
			require.Less(t, warps[group], warps[group+1], weights)
			own := a.warpGroups[warps[group]:warps[group+1]]
			require.Equal(t, slices.Repeat([]uint8{group}, len(own)), own, weights)
		}
	}
}
