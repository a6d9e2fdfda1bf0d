package main

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A path is a way to run three ranks, and what the report must then say.
type path struct {
	launcher, flags, transport, nic string
	processes                       int
}

// A meaning is what nccl-tests prints for a collective of 8, 2K and 512K on three
// ranks with the root 1, and the algorithms that auto takes for it.
type meaning struct {
	name    string
	bytes   []int
	last    string // of the last row's fields
	bus     float64
	inPlace bool
	algos   string
}

var (
	thirds, wholes = []int{0, 2016, 524256}, []int{8, 2048, 524288}

	meanings = []meaning{
		{"reduce_scatter", thirds, "524256 43688 float sum -1", 2.0 / 3, true, "direct"},
		{"all_gather", thirds, "524256 43688 float none -1", 2.0 / 3, true, "direct"},
		{"put", wholes, "524288 131072 float none -1", 1, false, "direct"},
		{"signal", []int{8}, "8 1 uint64 none -1", 1, false, "direct"},
		{"all_reduce", wholes, "524288 131072 float sum -1", 4.0 / 3, true, "one_shot two_shot"},
		{"broadcast", wholes, "524288 131072 float none 1", 1, true, "direct"},
		{"reduce", wholes, "524288 131072 float sum 1", 1, true, "direct"},
		{"gather", thirds, "524256 43688 float none 1", 2.0 / 3, true, "direct"},
		{"scatter", thirds, "524256 43688 float none 1", 2.0 / 3, true, "direct"},
		{"alltoall", thirds, "524256 43688 float none -1", 2.0 / 3, true, "direct"},
		{"alltoallv", thirds, "524256 43688 float none -1", 8.0 / 9, false, "auto"},
		{"sendrecv", wholes, "524288 131072 float none -1", 1, false, "direct"},
	}
	// basics are enough to try a way of starting ranks.
	basics = meanings[:4]
)

// algos lists those of the rows, without repeats.
func (r report) algos() string {
	var names []string
	for _, row := range r.Rows {
		names = append(names, row.Algo)
	}
	return strings.Join(slices.Compact(names), " ")
}

// sweep runs collectives on p.
func sweep(t *testing.T, memory string, p path, collectives []meaning) {
	for _, c := range collectives {
		o := run(t, 0, p.launcher+" bench "+c.name+" -b8 -e 1MB -f 256 -n 3 -r 1 --rounds 1 -T 30 -J out.json --memory "+memory+" "+p.flags)
		r, rows := o.report(t), o.rows()
		require.Len(t, r.Rows, len(c.bytes))
		require.Len(t, rows, len(c.bytes))
		assert.Equal(t, report{c.name, memory, p.transport, p.nic, "", 3, p.processes, r.Rows}, r)
		assert.Equal(t, c.last, strings.Join(rows[len(rows)-1][:5], " "))
		assert.Equal(t, c.algos, r.algos())
		assert.Contains(t, o.stdout, "# Out of bounds values : 0 OK\n# Avg bus bandwidth ")
		assert.NotContains(t, o.stderr, "ibchan:")
		for i, row := range r.Rows {
			require.Len(t, rows[i], 13)
			assert.Equal(t, c.inPlace, rows[i][12] == "0", c.name)
			assert.Equal(t, c.bytes[i], row.Bytes)
			assert.Equal(t, new(0), row.Wrong)
			assert.Nil(t, row.PeerTime)
			assert.Positive(t, row.Time)
			assert.InDelta(t, float64(row.Bytes)/row.Time/1000, row.AlgBW, 1e-9)
			assert.InDelta(t, row.AlgBW*c.bus, row.BusBW, 1e-9)
		}
	}
}

func TestSweeps(t *testing.T) {
	for name, p := range map[string]path{
		"processes":  {"", "--ranks 3", "nvl", "none", 3},
		"goroutines": {"", "--ranks 3 --in-process -u 1 --channels 2 --channel-bytes 16K --depth 2", "nvl", "none", 1},
		"launcher":   {"run -n 3 -- SELF", "--transport ibrc --qps 2 --proxies 2", "ibrc", "tcp", 3},
		"sim":        {"", "--ranks 3 --nic sim", "ibrc", "sim", 1},
		"ibgda":      {"", "--ranks 3 --transport ibgda --nic tcp --channels 2", "ibgda", "tcp", 3},
	} {
		t.Run(name, func(t *testing.T) { sweep(t, "host", p, basics) })
	}
	t.Run("hosts", func(t *testing.T) {
		inTwoLevels := slices.Clone(meanings)
		for i, m := range meanings {
			inTwoLevels[i].algos = cmp.Or(map[string]string{
				"reduce_scatter": "leader two_level", "all_gather": "leader two_level", "all_reduce": "leader", "broadcast": "leader", "reduce": "leader",
				"gather": "leader direct", "scatter": "leader direct", "alltoall": "two_level direct",
			}[m.name], m.algos)
		}
		sweep(t, "host", path{"", "--ranks 3 --hosts 2 --nic tcp --channels 2", "nvl+ibrc", "tcp", 3}, inTwoLevels)
	})
}

func everyTypeAndOperator(t *testing.T, flags string) outcome {
	o := run(t, 0, "bench reduce_scatter -d all -o all -b 100K -e 100K -n 1 -w 0 --rounds 1 -T 30 -J out.json "+flags)
	seen := map[string]bool{}
	for _, row := range o.rows() {
		seen[row[2]+" "+row[3]] = true
		assert.Equal(t, "0 0", row[8]+" "+row[12], row)
	}
	assert.Len(t, seen, 60)
	return o
}

func TestEveryTypeAndOperator(t *testing.T) {
	o := everyTypeAndOperator(t, "--memory host --ranks 3 --algo ring")
	assert.Equal(t, "ring", o.report(t).Rows[0].Algo)
}
