package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib/verbs"
)

// A taken is the path in a report.
type taken struct {
	Transport, NIC, Doorbell string
	Modelled                 bool
}

type counters struct {
	Descriptors, WQEs int
	Assisted          int `json:"assisted_doorbells"`
}

// An account is what a report says of how requests reached the NICs.
type account struct {
	taken
	Peer     string
	Geometry struct {
		QueueDepth int `json:"queue_depth"`
	}
	Counters     counters
	PeerCounters counters `json:"peer_counters"`
}

// assertTook checks the report, and that the table says the same.
func assertTook(t *testing.T, o outcome, want taken) account {
	t.Helper()
	a := decode[account](t, o)
	assert.Equal(t, want, a.taken)
	n := a.Counters
	assert.Equal(t, []bool{want.Transport == "ibrc", want.Transport == "ibgda", want.Doorbell == "assisted"},
		[]bool{n.Descriptors > 0, n.WQEs > 0, n.Assisted > 0}, "%+v", n)
	if want.Modelled {
		assert.Contains(t, o.stdout, fmt.Sprintf("# transport  ibgda (modelled), %s doorbell, NIC %s", want.Doorbell, want.NIC))
		assert.Contains(t, o.stdout, fmt.Sprintf("all ranks  : 0 descriptors, %d WQEs, %d assisted doorbells\n", n.WQEs, n.Assisted))
	} else {
		assert.NotContains(t, o.stdout, "modelled")
	}
	return a
}

func TestFlagsChooseThePath(t *testing.T) {
	bareHost(t)
	for flags, want := range map[string]taken{
		"--transport ibgda --nic tcp":                     {"ibgda", "tcp", "direct", true},
		"--nic sim --transport ibgda --doorbell assisted": {"ibgda", "sim", "assisted", true},
		"--nic sim --doorbell direct":                     {"ibgda", "sim", "direct", true},
		"--nic sim --model --doorbell auto":               {"ibgda", "sim", "direct", true},
		"--model":                                         {"ibgda", "tcp", "direct", true},
		"--nic tcp":                                       {"ibrc", "tcp", "none", false},
		"--transport nvl --nic tcp":                       {"nvl", "none", "none", false},
	} {
		t.Run(flags, func(t *testing.T) {
			o := run(t, 0, "bench put --ranks 2 --in-process --channels 1 --queue-depth 5 -e 1K -J out.json "+flags)
			assert.Equal(t, 5, assertTook(t, o, want).Geometry.QueueDepth)
		})
	}
}

func TestIBGDAOnVerbsIsNeverModelledUnasked(t *testing.T) {
	bareHost(t)
	for _, nic := range []string{"auto", "verbs", "verbs --model"} {
		o := run(t, statusFailed, "bench put --ranks 2 -e 1K --transport ibgda --nic "+nic)
		assert.Regexp(t, "ibgda on verbs: .*absent.so", o.stderr)
		assert.NotContains(t, o.stderr, "rank 1: ibchan:")
		assert.Empty(t, o.stdout)
		if nic != "verbs --model" {
			assert.Contains(t, o.stderr, "needs an mlx5 device")
		}
	}
}

// besideIBRC runs a sweep with --vs ibrc on two ranks.
func besideIBRC(t *testing.T, collective, memory, nic, doorbell string, more ...string) {
	t.Helper()
	const calls = 40
	o := run(t, 0, fmt.Sprintf("bench %s --ranks 2 --memory %s --transport ibgda --nic %s --doorbell %s --vs ibrc --channels 2 "+
		"-b 32 -e 128K -f 64 -n %d --rounds 1 -T 30 -J out.json", collective, memory, nic, doorbell, calls), more...)
	a, r, rows := assertTook(t, o, taken{"ibgda", nic, doorbell, true}), o.report(t), o.rows()
	assert.Equal(t, "ibrc "+memory, a.Peer+" "+r.Memory)
	require.NotEmpty(t, rows)
	require.Len(t, r.Rows, len(rows))
	assert.Greater(t, a.Counters.WQEs, 2*calls*len(rows))
	assert.Greater(t, a.PeerCounters.Descriptors, 2*calls*len(rows))
	assert.Zero(t, a.PeerCounters.WQEs)
	for i, row := range r.Rows {
		require.Len(t, rows[i], 16)
		assert.Equal(t, "0 0", rows[i][8]+" "+rows[i][14], "wrong elements")
		require.NotNil(t, row.PeerTime)
		ratio, err := strconv.ParseFloat(rows[i][15], 64)
		require.NoError(t, err)
		assert.InDelta(t, *row.PeerTime/row.Time, ratio, 0.01+ratio/1000)
	}
}

func TestBesideIBRC(t *testing.T) {
	besideIBRC(t, "put", "host", "sim", "assisted")
	besideIBRC(t, "signal", "host", "tcp", "direct")
	besideIBRC(t, "reduce_scatter", "host", "tcp", "assisted")
	besideIBRC(t, "all_gather", "host", "sim", "direct", "-R", "2")
	besideIBRC(t, "all_reduce", "host", "sim", "direct", "--plan", "all_reduce/ring")
	besideIBRC(t, "sendrecv", "host", "sim", "direct")
}

func TestRDMAModelInFrontOfVerbs(t *testing.T) {
	if err := verbs.Probe(); err != nil && os.Getenv("IBCHAN_TEST_REQUIRE_RDMA") != "1" {
		t.Skip("needs an RDMA device:", err)
	}
	besideIBRC(t, "put", "host", "verbs", "direct", "--model")
}

func TestFlapsNeedALinkThatFailsOver(t *testing.T) {
	const sweep = "bench all_reduce --memory host --ranks 2 --flaps 1 -b 64K -e 64K "
	for _, path := range []string{"--transport nvl", "--transport ibgda --nic sim"} {
		require.Equal(t, 1, strings.Count(run(t, statusUsage, sweep+path).stderr, "--flaps needs a link that can fail over"), path)
	}
	require.Contains(t, run(t, 0, sweep+"--transport ibrc --nic sim -n 200").stderr, "a link has failed over")
}
