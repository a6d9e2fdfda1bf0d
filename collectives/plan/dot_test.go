package plan_test

import (
	"bytes"
	"encoding/xml"
	"io"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

func drawn(t *testing.T, p *plan.Plan, r *plan.Report) string {
	var b strings.Builder
	require.NoError(t, plan.Draw(&b, p, r))
	return b.String()
}

func TestDrawPlan(t *testing.T) {
	p := serialPlan(plan.Custom, []plan.Step{sending(1, 1), {Signal: []int{1}}}, []plan.Step{receiving(0, 0)})
	p.Name = "a\"b\\N\n&lt;\xff"
	const want = `digraph plan {
	label="a\"b\\N &amp;lt;�";
	labelloc=t;
	node [shape=box];
	subgraph cluster_0 {
		label="rank 0";
		r0g0s0 [label="rank 0, group 0, step 0\nchannel 0, lag 0\ncopy in[1] to slot@1"];
		r0g0s1 [label="rank 0, group 0, step 1\nchannel 0, lag 0\nsignal [1]", color=red];
	}
	subgraph cluster_1 {
		label="rank 1";
		r1g0s0 [label="rank 1, group 0, step 0\nchannel 0, lag 0\ncopy slot@0 to out[0]"];
	}
	r0g0s0 -> r0g0s1 [label="order", weight=8];
	r0g0s0 -> r1g0s0 [label="slot", color=blue];
}
`
	assert.Equal(t, want, drawn(t, p, plan.Check(p, plan.Options{})))
	assert.Equal(t, strings.Replace(want, ", color=red", "", 1), drawn(t, p, nil))
}

func TestDrawWitness(t *testing.T) {
	p := overfullPlan()
	r := plan.Check(p, plan.Options{})
	text := drawn(t, p, r)
	for _, edge := range []string{
		`r0g0s2 -> r0g0s3 [label="order"`, `r0g0s3 -> r1g0s2 [label="capacity"`,
		`r1g0s2 -> r1g0s3 [label="order"`, `r1g0s3 -> r0g0s2 [label="capacity"`,
	} {
		assert.Contains(t, text, edge)
	}
	assert.Equal(t, 4, strings.Count(text, "->"))
	assert.NotContains(t, text, "r0g0s0")

	require.ErrorContains(t, plan.Draw(io.Discard, serialPlan(plan.Custom, nil), r), "of another plan")
	require.ErrorContains(t, plan.Draw(io.Discard, p, &plan.Report{Status: plan.Cycle}), "not closed")
	reader, writer := io.Pipe()
	require.NoError(t, reader.Close())
	assert.ErrorIs(t, plan.Draw(writer, p, r), io.ErrClosedPipe)
}

func TestGraphvizShowsNamesAsText(t *testing.T) {
	if _, err := exec.LookPath("dot"); err != nil {
		t.Skip("Graphviz's dot is not installed")
	}
	p := overfullPlan()
	p.Name = `"; evil -> node; \G <b> &lt; \`
	for title, r := range map[string]*plan.Report{p.Name: nil, p.Name + ": a cycle": plan.Check(p, plan.Options{})} {
		dot := exec.CommandContext(t.Context(), "dot", "-Tsvg")
		dot.Stdin = strings.NewReader(drawn(t, p, r))
		svg, err := dot.Output()
		require.NoError(t, err)
		var picture struct {
			Title string `xml:"g>text"`
		}
		require.NoError(t, xml.NewDecoder(bytes.NewReader(svg)).Decode(&picture))
		assert.Equal(t, title, picture.Title)
	}
}
