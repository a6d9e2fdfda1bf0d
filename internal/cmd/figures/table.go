package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/internal/bytesize"
)

// A block is the part of a table for one number of ranks.
type block struct {
	ranks   int
	columns []column
}

// A column is a collective's sweeps of each type, and the floors of the rows that are shown.
type column struct {
	collective
	types  []sweeps
	floors map[int]float64
}

// sweeps are of one kind, by rising mean ratio.
type sweeps []*bench.Report

// median rounds toward the worse run.
func (s sweeps) median() *bench.Report { return s[(len(s)-1)/2] }

func ratio(row bench.Row) float64 { return row.PeerMicros / row.Micros }

func meanRatio(r *bench.Report) float64 {
	mean, _ := r.MeanRatio()
	return mean
}

func worstRatio(r *bench.Report) float64 {
	worst := math.Inf(1)
	for _, row := range r.Rows {
		worst = min(worst, ratio(row))
	}
	return worst
}

// section returns the path's command, table and plot.
func (p path) section(blocks []block) string {
	var text strings.Builder
	first := blocks[0].columns[0].types[0].median()
	env, args := p.commandLine(collectives[0], p.ranks[0], p.types[0])
	fmt.Fprintf(&text, "```\n%s\n```\n\n", strings.Join(slices.Concat(env, []string{"ibchan", "bench"}, args), " "))
	fmt.Fprintf(&text, "On %s. A cell is ibchan / %s / the floor, in µs a call.\n\n", first.Hardware, first.Peer)
	titles := []string{"Size"}
	for _, c := range collectives {
		titles = append(titles, c.title)
	}
	if first.Rows[0].PeerTimes != nil {
		titles = append(titles, "The peer's reduce-scatter, Ring / PAT")
	}
	lines := [][]string{titles, slices.Concat([]string{"---"}, slices.Repeat([]string{"--:"}, len(titles)-1))}
	for _, b := range blocks {
		lines = append(lines, p.lines(b)...)
	}
	for _, cells := range lines {
		cells = append(cells, make([]string, len(titles)-len(cells))...)
		text.WriteString("| " + strings.Join(cells, " | ") + " |\n")
	}
	fmt.Fprintf(&text, "\n![Time and bandwidth of %s by size](plots/%s.png)\n", plotted, p.name)
	return text.String()
}

func (p path) lines(b block) (lines [][]string) {
	line := func(label string, cell func(column) string) {
		cells := []string{label}
		for _, c := range b.columns {
			cells = append(cells, cell(c))
		}
		lines = append(lines, cells)
	}
	// byType joins a figure for each type.
	byType := func(format string, figure func(*bench.Report) float64) func(column) string {
		return func(c column) string {
			var figures []string
			for _, runs := range c.types {
				figures = append(figures, fmt.Sprintf(format, figure(runs.median())))
			}
			return strings.Join(figures, ", ")
		}
	}
	if len(p.ranks) > 1 {
		lines = append(lines, []string{fmt.Sprintf("***%d ranks***", b.ranks)})
	}
	first := b.columns[0].types[0].median()
	for _, i := range p.shown(first) {
		line(bytesize.Format(first.Rows[i].Bytes), func(c column) string {
			row := c.types[0].median().Rows[i]
			return micros(row.Micros) + " / " + micros(row.PeerMicros) + " / " + micros(c.floors[i])
		})
		if times := first.Rows[i].PeerTimes; times != nil {
			last := &lines[len(lines)-1]
			*last = append(*last, setting(times, bench.PeerRing)+" / "+setting(times, bench.PeerPAT))
		}
	}
	line("**peer / ibchan, geometric mean**", byType("**%.2f**", meanRatio))
	line("worst size", byType("%.2f", worstRatio))
	if p.runs > 1 {
		line(fmt.Sprintf("the mean in %d sweeps", p.runs), func(c column) string {
			return fmt.Sprintf("%.2f to %.2f", meanRatio(c.types[0][0]), meanRatio(c.types[0][p.runs-1]))
		})
	}
	return lines
}

func setting(times map[bench.PeerAlgorithm]float64, name bench.PeerAlgorithm) string {
	if t, ok := times[name]; ok {
		return micros(t)
	}
	return "refused"
}

func micros(t float64) string {
	if t < 99.95 {
		return strconv.FormatFloat(t, 'f', 1, 64)
	}
	return message.NewPrinter(language.English).Sprintf("%.0f", t)
}
