package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// steps lists what the stand-ins say of graphs and of NCCL's allreduce.
func (o outcome) steps() string {
	var steps strings.Builder
	for _, m := range regexp.MustCompile(`(?m)^(?:graph: (\w+)|\d: (allreduce \d+))`).FindAllStringSubmatch(o.stderr, -1) {
		steps.WriteString(m[1] + m[2] + ", ")
	}
	return steps.String()
}

func TestWhatAGraphHolds(t *testing.T) {
	if !standIns(t) {
		return
	}
	const (
		asked         = "begin, end, close, " // which protocol a captured call would use
		ours          = "begin, end, replay, replay, replay, close, "
		theirs        = "allreduce 16, begin, allreduce 16, allreduce 16, end, allreduce 1, replay, replay, replay, close, "
		oursChecked   = "begin, end, replay, close, "
		theirsChecked = "allreduce 16, begin, allreduce 16, end, replay, close, "
	)
	const sweep = "bench all_reduce --vs nccl -G 3 -n 2 -w 0 --rounds 1 -e 64"
	o := run(t, 0, sweep+" --peer-algo default")
	assert.Equal(t, asked+asked+ours+theirs+oursChecked+theirsChecked+ours+oursChecked+theirsChecked, o.steps())
	assert.Contains(t, o.stdout, "1 to warm up")

	// One call shows that the peer takes ring, which then has graphs of its own. It refuses PAT.
	const checks = oursChecked + theirsChecked + theirsChecked
	assert.Equal(t, asked+"allreduce 1, "+asked+ours+theirs+theirs+checks+ours+checks, run(t, 0, sweep).steps())
}

func TestAGraphHoldsNCCLsGroups(t *testing.T) {
	if !standIns(t) {
		return
	}
	o := run(t, 0, "bench all_reduce --vs nccl --peer-algo default -R 2 -m 2 -G 1 -n 2 --rounds 1 -c 0 -e 64")
	// The stand-in's output buffer is at 0x10000. A single call lines the ranks up.
	const group, ours = "start 0x10000 0x10040 end ", "begin end replay close"
	assert.Equal(t, "begin end close begin end close "+ours+" "+group+"begin "+group+group+"end 0x10000 replay close "+ours,
		strings.Join(o.matches(`(?m)^(?:graph:|group:|0: allreduce .* to) (\w+)`), " "))
}

func TestGraphTimeIsForACall(t *testing.T) {
	if !standIns(t) {
		return
	}
	micros := run(t, 0, "bench sendrecv -G 100 -n 4 --rounds 1 -c 0 -e 64 -J out.json").report(t).Rows[0].Time
	assert.GreaterOrEqual(t, micros, 1000.0/4)
	assert.Less(t, micros, 100*1000.0/4)
}

func TestNoRankMakesOrFreesAGraphDuringAReplay(t *testing.T) {
	if !standIns(t) {
		return
	}
	// Four timed rounds and a check. In signal the third rank has nothing to time, but must keep step.
	const want = `^((begin, |end, ){6}(replay, ){6}(close, ){3}){4}(begin, |end, ){6}(replay, ){3}(close, ){3}$`
	for _, collective := range []string{"put", "signal", "sendrecv"} {
		o := run(t, 0, "bench "+collective+" --ranks 3 --in-process --channels 1 -G 2 --rounds 4 -e 64 -T 20")
		assert.Regexp(t, want, o.steps(), collective)
	}
}
