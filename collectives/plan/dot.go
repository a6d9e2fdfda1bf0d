package plan

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/internal/stderr"
)

// Draw writes a graph in the language of Graphviz: the witness if r has a cycle, and
// else the whole plan, with the steps that r blames in red. r may be nil. Arrows
// point from a step to those that wait for it.
func Draw(w io.Writer, p *Plan, r *Report) error {
	if err := p.validateForm(); err != nil {
		return invalid(err)
	}
	if r == nil {
		r = &Report{}
	}
	d := drawing{Writer: bufio.NewWriter(w), plan: p}
	if r.Status == Cycle {
		if err := d.witness(r); err != nil {
			return invalid(err)
		}
	} else {
		d.whole(r)
	}
	fmt.Fprintln(d, "}")
	return d.Flush()
}

type drawing struct {
	*bufio.Writer
	plan *Plan
}

func (d drawing) begin(title string) {
	fmt.Fprintf(d, "digraph plan {\n\tlabel=%s;\n\tlabelloc=t;\n\tnode [shape=box];\n", dotString(title))
}

func (d drawing) witness(r *Report) error {
	if len(r.Edges) == 0 || len(r.Witness) != len(r.Edges)+1 || r.Witness[0] != r.Witness[len(r.Edges)] {
		return errors.New("the report's witness is not closed")
	}
	for _, l := range r.Witness {
		if !d.plan.hasStep(l) {
			return fmt.Errorf("the report is of another plan: this one lacks (%v)", l)
		}
	}
	d.begin(d.plan.Name + ": a cycle")
	for i, edge := range r.Edges {
		d.step("\t", r.Witness[i], true)
		d.edge(r.Witness[i+1], r.Witness[i], edge)
	}
	return nil
}

func (p *Plan) hasStep(l Location) bool {
	return l.Rank >= 0 && l.Rank < len(p.Ranks) && l.Group >= 0 && l.Group < len(p.Ranks[l.Rank].Groups) &&
		l.Step >= 0 && l.Step < len(p.Ranks[l.Rank].Groups[l.Group])
}

func (d drawing) whole(r *Report) {
	blamed := r.blamed()
	d.begin(d.plan.Name)
	for rank := range d.plan.Ranks {
		fmt.Fprintf(d, "\tsubgraph cluster_%d {\n\t\tlabel=\"rank %d\";\n", rank, rank)
		for group, steps := range d.plan.Ranks[rank].Groups {
			for i := range steps {
				l := Location{rank, group, i}
				d.step("\t\t", l, slices.Contains(blamed, l))
			}
		}
		fmt.Fprintln(d, "\t}")
	}
	g := newStepGraph(d.plan)
	g.findConnections()
	g.linkConnections(maxSteps) // No ring fills, since the depth is no part of a plan.
	for _, e := range g.edges {
		if g.step(e.From) != nil && g.step(e.To) != nil {
			d.edge(g.locate(e.From), g.locate(e.To), labelEdges[e.Label])
		}
	}
}

// blamed returns the steps of a mismatch or of problems.
func (r *Report) blamed() (steps []Location) {
	if r.Unmatched != nil {
		steps = append(steps, r.Unmatched.Locations...)
	}
	for _, problem := range r.Problems {
		steps = append(steps, problem.Locations...)
	}
	return steps
}

func (d drawing) step(indent string, l Location, blamed bool) {
	lines := append([]string{l.String()}, stepLines(&d.plan.Ranks[l.Rank].Groups[l.Group][l.Step])...)
	color := ""
	if blamed {
		color = ", color=red"
	}
	fmt.Fprintf(d, "%s%s [label=%s%s];\n", indent, dotName(l), dotString(lines...), color)
}

var edgeStyles = map[Edge]string{
	OrderEdge:    ", weight=8",
	AfterEdge:    ", style=dotted",
	SlotEdge:     ", color=blue",
	SignalEdge:   ", color=darkgreen, style=dashed",
	CapacityEdge: ", color=orange, style=bold",
}

func (d drawing) edge(from, to Location, edge Edge) {
	fmt.Fprintf(d, "\t%s -> %s [label=%s%s];\n", dotName(from), dotName(to), dotString(string(edge)), edgeStyles[edge])
}

func dotName(l Location) string { return fmt.Sprintf("r%dg%ds%d", l.Rank, l.Group, l.Step) }

var dotEscapes = strings.NewReplacer(`"`, `\"`, `\`, `\\`, "&", "&amp;")

// dotString quotes the lines of a label so that Graphviz shows them as they are, but
// for control characters and the end of a very long line.
func dotString(lines ...string) string {
	const longest = 200
	var shown []string
	for _, line := range lines {
		if start := fmt.Sprintf("%.*s", longest, line); start != line {
			line = start + "..."
		}
		shown = append(shown, dotEscapes.Replace(stderr.Printable(line)))
	}
	return `"` + strings.Join(shown, `\n`) + `"`
}

// stepLines tells what a step does, or the start of it.
func stepLines(s *Step) []string {
	const mostMoves = 8
	lines := []string{fmt.Sprintf("channel %d, lag %d", s.Channel, s.Lag)}
	list := func(verb string, peers []int) {
		if len(peers) > 0 {
			lines = append(lines, fmt.Sprint(verb, " ", peers))
		}
	}
	list("wait", s.Wait)
	list("flush", s.Flush)
	for _, m := range s.Moves[:min(len(s.Moves), mostMoves)] {
		lines = append(lines, fmt.Sprintf("%s %s to %s", jsonActions[m.Action], operandsText(m.Sources), operandsText(m.Targets)))
	}
	if len(s.Moves) > mostMoves {
		lines = append(lines, fmt.Sprintf("and %d more moves", len(s.Moves)-mostMoves))
	}
	list("signal", s.Signal)
	return lines
}

func operandsText(operands []Operand) string {
	const most = 4
	var words []string
	for _, o := range operands[:min(len(operands), most)] {
		words = append(words, string(appendOperand(nil, o)))
	}
	if len(operands) > most {
		words = append(words, fmt.Sprintf("%d more", len(operands)-most))
	}
	return strings.Join(words, ", ")
}
