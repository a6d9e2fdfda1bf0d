package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A tally counts a rank's slices in a timeline.
type tally struct{ calls, channels, phases, posts int }

// traced reads trace.json, which must be of one communicator, and returns the tallies by rank.
func (o outcome) traced(t *testing.T) map[int]tally {
	t.Helper()
	file := decodeFile[struct {
		TraceEvents []struct {
			Ph, Cat, Name string
			Pid           int
			Args          struct{ Name string }
		}
	}](t, o, "trace.json")
	ranks, tallies := map[int]int{}, map[int]tally{}
	for _, e := range file.TraceEvents {
		if e.Name == "process_name" {
			var rank int
			_, err := fmt.Sscanf(e.Args.Name, "rank %d", &rank)
			require.NoError(t, err)
			require.NotContains(t, tallies, rank)
			ranks[e.Pid] = rank
		}
		n := tallies[ranks[e.Pid]]
		switch e.Ph + " " + e.Cat {
		case "X call":
			n.calls++
		case "X channel":
			n.channels++
		case "X phase":
			n.phases++
		case "b post":
			n.posts++
		}
		tallies[ranks[e.Pid]] = n
	}
	return tallies
}

// Out of place and in place, traceSweep warms up, has two rounds that each line up first, and checks.
const eagerCalls = 2 * (1 + 2*(1+4) + 1)

// traceSweep traces three ranks, each of which must make so many calls.
func traceSweep(t *testing.T, flags string, calls int, posts bool) {
	t.Helper()
	o := run(t, 0, "bench reduce_scatter --ranks 3 --channels 2 --channel-bytes 256K -e 3M -n 4 --rounds 2 -T 20 --trace trace.json "+flags)
	require.Len(t, o.rows(), 1, "the summary must not look like rows")
	assert.Regexp(t, `(?s)# Avg bus bandwidth.*\n# The slowest is rank [012]: `, o.stdout)
	if o.usesNICs() {
		calls++ // One more call counts the bytes.
	}
	tallies := o.traced(t)
	require.Len(t, tallies, 3)
	for rank, n := range tallies {
		assert.Equal(t, calls, n.calls)
		assert.Equal(t, 2*calls-4, n.channels, "only the calls that line up leave a channel out")
		assert.Greater(t, n.phases, n.channels)
		assert.Equal(t, posts, n.posts > 0)
		assert.Regexp(t, fmt.Sprintf(`\n# +%d +%d +0( +[\d.]+){3} +%d +0 +0\n`, rank, calls, n.posts), o.stdout)
	}
}

func TestTrace(t *testing.T) {
	for flags, posts := range map[string]bool{
		"": false, "--in-process": false, "--nic tcp": true,
		"--transport ibgda --doorbell direct --nic sim --vs ibrc": false, // Only the peer has a proxy.
	} {
		t.Run(flags, func(t *testing.T) { traceSweep(t, "--memory host "+flags, eagerCalls, posts) })
	}
}

func TestTraceOfPuts(t *testing.T) {
	o := run(t, 0, "bench put --memory host --ranks 2 --nic tcp -e 64 -n 50 --rounds 1 --trace trace.json")
	assert.Contains(t, o.stdout, "# No slowest rank")
	assert.Equal(t, 0, o.traced(t)[1].calls)
	assert.GreaterOrEqual(t, o.traced(t)[1].posts, 50)
}
