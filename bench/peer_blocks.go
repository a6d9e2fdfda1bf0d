package bench

import (
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"
)

// BestBlocks in [Options.PeerBlocks] gives NCCL the fastest of two settings at each size:
// its own choice among the numbers of blocks that fit on the GPU, and 8 blocks.
const BestBlocks = -1

const (
	maxPeerBlocks = 64 // NCCL's limit
	fewPeerBlocks = 8
)

// A blockLimit is the blocks that one of NCCL's communicators may launch.
//
// Each limit takes a communicator. NCCL's limit for a single call would not do: sends and receives
// have none, it keeps the calls of a group from being aggregated, and it cannot add channels.
type blockLimit struct {
	most int // 0 sets no limit
	// exact makes most the minimum too. Otherwise NCCL chooses by size.
	exact bool
	// variable names the one that overrides the limit, if any does.
	variable string
}

// String returns the limit's name in a report.
func (l blockLimit) String() string {
	switch {
	case l.variable != "":
		return "env"
	case l.exact:
		return strconv.Itoa(l.most)
	}
	return fmt.Sprint("1-", l.most)
}

// bytes is left free on the GPU for the communicator's buffers.
func (l blockLimit) bytes() int { return max(l.most, 16) * 16 << 20 }

func blocksVariable() string { return firstSet("NCCL_MAX_CTAS", "NCCL_MIN_CTAS") }

func (o Options) validatePeerBlocks() error {
	switch n := o.PeerBlocks; {
	case n == 0:
	case n < BestBlocks || n > maxPeerBlocks:
		return badOptions("the peer's number of blocks is %d: it must be from 1 to %d, or the best", n, maxPeerBlocks)
	case o.Peer != NCCL:
		return badOptions("only the peer %s has a choice of blocks", NCCL)
	case n != BestBlocks && blocksVariable() != "":
		return badOptions("%s would override the peer's %s: unset it", blocksVariable(), counted(n, "block", "s"))
	}
	return nil
}

// fittingBlocks returns how many blocks each rank's NCCL can have on a GPU. NCCL hangs
// unless those of all ranks that share the GPU are resident together.
func (c *collective) fittingBlocks(multiprocessors, sharers int) int {
	if sharers == 1 {
		return maxPeerBlocks
	}
	// A block fills a multiprocessor, and clusters of blocks cannot reach the odd ones: 128 of 132.
	n := min(max(multiprocessors&^15/sharers, 1), maxPeerBlocks)
	if c.nccl == 0 { // NCCL rounds the channels of sends and receives up to a power of two.
		return 1 << (bits.Len(uint(n)) - 1)
	}
	return n
}

// blockLimits lists those that NCCL is to run within, given how many blocks fit.
func (o Options) blockLimits(fit, channels, ranks int) ([]blockLimit, error) {
	variable := blocksVariable()
	switch n := o.PeerBlocks; {
	case o.Peer != NCCL:
		return nil, nil
	case n > fit:
		return nil, badOptions("NCCL would hang with %d blocks a rank, since %d fit on a GPU that ranks share", n, fit)
	case n > 0:
		return []blockLimit{{most: n, exact: true}}, nil
	case n == 0:
		return []blockLimit{{most: min(channels, fit), exact: true, variable: variable}}, nil
	case variable != "" || fit <= fewPeerBlocks || ranks == 1: // A lone rank only copies.
		return []blockLimit{{most: fit, variable: variable}}, nil
	}
	return []blockLimit{{most: fit}, {most: fewPeerBlocks, exact: true}}, nil
}

// describeBlocks says for the table's header what the limits are.
func describeBlocks(limits []blockLimit) string {
	if variable := limits[0].variable; variable != "" {
		return "blocks as " + variable + " says"
	}
	if slices.Equal(limits, []blockLimit{{most: 1, exact: true}}) {
		return "1 block a rank"
	}
	var names []string
	for _, l := range limits {
		names = append(names, l.String())
	}
	return strings.Join(names, " or ") + " blocks a rank"
}
