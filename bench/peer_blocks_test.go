package bench

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
)

func TestPeerBlockLimits(t *testing.T) {
	for _, c := range []struct {
		collective                     Collective
		blocks, multiprocessors, ranks int
		variable, want                 string
	}{
		{AllReduce, BestBlocks, 132, 2, "", "1-64 or 8 blocks a rank"},
		{AllReduce, BestBlocks, 132, 3, "", "1-42 or 8 blocks a rank"},
		{AllToAll, BestBlocks, 132, 3, "", "1-32 or 8 blocks a rank"},
		{AllReduce, BestBlocks, 132, 8, "", "1-16 or 8 blocks a rank"},
		{AllReduce, BestBlocks, 108, 8, "", "1-12 or 8 blocks a rank"},
		{AllReduce, BestBlocks, 132, 16, "", "1-8 blocks a rank"},
		{AllReduce, BestBlocks, 14, 1, "", "1-64 blocks a rank"},
		{AllReduce, BestBlocks, 132, 2, "NCCL_MIN_CTAS", "blocks as NCCL_MIN_CTAS says"},
		{AllReduce, 0, 132, 2, "", "24 blocks a rank"},
		{AllReduce, 0, 132, 8, "", "16 blocks a rank"},
		{AllReduce, 0, 132, 2, "NCCL_MAX_CTAS", "blocks as NCCL_MAX_CTAS says"},
		{AllReduce, 1, 132, 8, "", "1 block a rank"},
		{AllReduce, 16, 132, 8, "", "16 blocks a rank"},
		{AllReduce, 17, 132, 8, "", "bad options: NCCL would hang with 17 blocks a rank, since 16 fit on a GPU that ranks share"},
		{AllReduce, 65, 132, 1, "", "bad options: the peer's number of blocks is 65: it must be from 1 to 64, or the best"},
		{AllReduce, -2, 132, 1, "", "bad options: the peer's number of blocks is -2: it must be from 1 to 64, or the best"},
		{AllReduce, 8, 132, 2, "NCCL_MAX_CTAS", "bad options: NCCL_MAX_CTAS would override the peer's 8 blocks: unset it"},
	} {
		t.Run(fmt.Sprint(c.collective, c.blocks, c.multiprocessors, c.ranks, c.variable), func(t *testing.T) {
			t.Setenv("NCCL_MAX_CTAS", "")
			t.Setenv("NCCL_MIN_CTAS", "")
			if c.variable != "" {
				t.Setenv(c.variable, "4")
			}
			o := Options{Collective: c.collective, Peer: NCCL, PeerBlocks: c.blocks}
			limits, err := o.blockLimits(o.collective().fittingBlocks(c.multiprocessors, c.ranks), 24, c.ranks)
			if invalid := o.Validate(c.ranks); invalid != nil {
				err = invalid
			}
			if err != nil {
				require.ErrorIs(t, err, ErrOptions)
				assert.Equal(t, c.want, strings.TrimPrefix(err.Error(), "ibchan: "))
			} else {
				assert.Equal(t, c.want, describeBlocks(limits))
			}
		})
	}
}

func TestPeerGetsItsBestBlocks(t *testing.T) {
	report, err := job(t, ibchan.HostMemory, small(AllReduce), func(r *runner) {
		r.tamper = func(r *runner) {
			add := func(setting PeerAlgorithm, blocks string, latency, bytesPerMicro int) {
				e := posing(r, setting, func(s shape) (int, error) { return latency + s.bytes/bytesPerMicro, nil })
				e.blocks = blocks
				r.theirs = append(r.theirs, e)
			}
			add("default", "1-64", 20, 96)
			add("ring", "1-64", 90, 1024)
			add("default", "8", 10, 48)
			add("ring", "8", 80, 512)
		}
	})
	require.NoError(t, err)
	var winners []string
	for _, row := range report.Rows {
		winners = append(winners, fmt.Sprintf("%s/%s %v", row.PeerAlgo, row.PeerBlocks, row.PeerMicros))
	}
	assert.Equal(t, []string{"default/8 12", "default/1-64 52", "ring/1-64 186"}, winners)
	assert.Equal(t, map[PeerAlgorithm]float64{"default": 52, "ring": 86}, report.Rows[1].PeerTimes)
	assert.Equal(t, map[string]map[PeerAlgorithm]float64{"1-64": {"default": 52, "ring": 93}, "8": {"default": 74, "ring": 86}},
		report.Rows[1].PeerTimesByBlocks)
}
