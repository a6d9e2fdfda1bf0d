package collectives

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/abi"
)

// documented returns the rows of the manual's table whose header starts so. A cell is the
// names that it has in backquotes, spelt as plain spells them.
func documented(t *testing.T, header string) (rows [][][]string) {
	text, err := os.ReadFile("../docs/algorithms.md")
	require.NoError(t, err)
	_, rest, found := strings.Cut(string(text), "\n"+header)
	require.True(t, found, header)
	rest, _, _ = strings.Cut(rest, "\n\n")
	for _, line := range strings.Split(rest, "\n")[2:] {
		var cells [][]string
		for _, cell := range strings.Split(line, "|")[1:] {
			cells = append(cells, regexp.MustCompile("`[^`]+`|by rank|by host").FindAllString(cell, -1))
			for i, name := range cells[len(cells)-1] {
				cells[len(cells)-1][i] = plain(name)
			}
		}
		rows = append(rows, cells)
	}
	return rows
}

// plain spells `AllGatherV` and all_gatherv alike.
func plain(name string) string {
	return strings.ToLower(strings.NewReplacer("`", "", "_", "").Replace(name))
}

func (e *entry) plainName() string {
	if e.uneven {
		return plain(string(e.collective)) + "v"
	}
	return plain(string(e.collective))
}

func TestManualListsTheTable(t *testing.T) {
	kernelNames := map[*kernel]string{&llKernel: "ll", &directKernel: "direct", &zeroCopyKernel: "zerocopy", &hostLLKernel: "hostll"}
	calls, algorithms, served := map[string][]string{}, map[string][]string{}, map[string][]string{}
	for _, e := range table {
		for _, r := range e.rows {
			a := plain(r.algorithm.String())
			calls[a] = append(calls[a], e.plainName())
			if r.mapped != nil {
				algorithms[e.plainName()] = append(algorithms[e.plainName()], a)
			}
			for _, k := range r.kernels {
				key := kernelNames[k] + " " + plain(k.protocol.String())
				served[key] = append(served[key], plain(string(e.collective))+"/"+a)
			}
		}
	}

	got := map[string][]string{}
	for _, cells := range documented(t, "| Algorithm | Calls |") {
		got[cells[0][0]] = cells[1]
		a := slices.IndexFunc(algorithmNames, func(name string) bool { return plain(name) == cells[0][0] })
		require.Equal(t, traitsOf[a].rankOrder, slices.Contains(cells[3], "by rank"), "the order of %s", cells[0][0])
		require.Equal(t, traitsOf[a].twoLevel, slices.Contains(cells[3], "by host"), "the order of %s", cells[0][0])
	}
	require.Equal(t, calls, got)

	clear(got)
	for _, cells := range documented(t, "| Kernel | Protocol |") {
		got[cells[0][0]+" "+cells[1][0]] = cells[2]
	}
	require.Equal(t, served, got)

	// Reading along a row, the manual names Auto's choices in the order in which it tries them.
	clear(got)
	for _, cells := range documented(t, "| Call | Auto takes") {
		for _, call := range cells[0] {
			got[call] = slices.DeleteFunc(slices.Clone(cells[1]), func(name string) bool { return calls[name] == nil })
		}
	}
	require.Equal(t, algorithms, got)
}

// The kernel is chosen before its plan is loaded, but is launched with the plan's blocks.
func TestZeroCopyKernelForeseesItsBlocks(t *testing.T) {
	j := job{ranks: 4, allMapped: true, onGPU: true, sharedBytes: 227 << 10, geometry: ibchan.Geometry{Channels: 200, ChannelBytes: 4 << 10, Depth: 4}}
	for _, c := range []plan.Collective{plan.ReduceScatter, plan.AllGather, plan.AllReduce} {
		p, err := plan.Builtin(string(c)+"/zero_copy", plan.Job{Ranks: j.ranks})
		require.NoError(t, err)
		n := needsOf(p)
		for shard := 1 << 10; shard <= 8<<20; shard *= 2 {
			fits := n.tiling(j.geometry, shard, pieceBytes, false).replicas <= abi.LLPackets
			require.Equal(t, fits, query{job: &j, entry: entryOf(c, false), shard: shard}.fitsZeroCopyKernel(ZeroCopy), "%s of %d", c, shard)
		}
	}
}
