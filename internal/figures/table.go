package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/internal/bytesize"
)

// A column is a collective's sweeps, by rising mean ratio, and the floor of each row.
type column struct {
	collective
	runs   []*bench.Report
	floors []float64
}

// median rounds toward the worse run.
func (c column) median() *bench.Report { return c.runs[(len(c.runs)-1)/2] }

func meanRatio(r *bench.Report) float64 {
	mean, _ := r.MeanRatio()
	return mean
}

func worstRatio(r *bench.Report) float64 {
	worst := math.Inf(1)
	for _, row := range r.Rows {
		worst = min(worst, row.PeerMicros/row.Micros)
	}
	return worst
}

// section returns the path's command, table and plot.
func (p path) section(columns []column) string {
	var b strings.Builder
	line := func(label string, cell func(column) string) {
		b.WriteString("| " + label)
		for _, c := range columns {
			b.WriteString(" | " + cell(c))
		}
		b.WriteString(" |\n")
	}
	first := columns[0].median()
	fmt.Fprintf(&b, "```\nibchan bench %s %s\n```\n\n", columns[0].name, p.flags)
	fmt.Fprintf(&b, "On %s. A cell is ibchan / %s / the floor, in µs a call.\n\n", first.Hardware, first.Peer)
	line("Size", func(c column) string { return c.title })
	b.WriteString("|---" + strings.Repeat("|--:", len(columns)) + "|\n")
	for i, row := range first.Rows {
		line(bytesize.Format(row.Bytes), func(c column) string {
			row := c.median().Rows[i]
			return micros(row.Micros) + " / " + micros(row.PeerMicros) + " / " + micros(c.floors[i])
		})
	}
	line("**peer / ibchan, geometric mean**", func(c column) string { return fmt.Sprintf("**%.2f**", meanRatio(c.median())) })
	line("worst size", func(c column) string { return fmt.Sprintf("%.2f", worstRatio(c.median())) })
	line(fmt.Sprintf("the mean in %d sweeps", len(columns[0].runs)), func(c column) string {
		return fmt.Sprintf("%.2f to %.2f", meanRatio(c.runs[0]), meanRatio(c.runs[len(c.runs)-1]))
	})
	fmt.Fprintf(&b, "\n![Time and bandwidth of %s by size](plots/%s.png)\n", plotted, p.name)
	return b.String()
}

func micros(t float64) string {
	if t < 99.95 {
		return strconv.FormatFloat(t, 'f', 1, 64)
	}
	text := strconv.FormatFloat(t, 'f', 0, 64)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

// splice replaces what lies between a page's marks of a name.
func splice(page, name, section string) (string, error) {
	opening, closing := "<!-- "+name+" -->\n", "<!-- /"+name+" -->\n"
	before, rest, _ := strings.Cut(page, opening)
	_, after, found := strings.Cut(rest, closing)
	if !found {
		return "", fmt.Errorf("it lacks the lines %q and then %q", opening, closing)
	}
	return before + opening + section + closing + after, nil
}
