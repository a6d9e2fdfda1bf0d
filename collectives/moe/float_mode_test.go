package moe

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestSumsKeepDenormalsInAnyFloatMode(t *testing.T) {
	sum := []float32{math.Float32frombits(1)}
	ranktest.FlushingDenormals(t, func() { addWeighted(sum, 1, []byte{2, 0}) })
	require.Equal(t, uint32(2<<16+1), math.Float32bits(sum[0]))
}
