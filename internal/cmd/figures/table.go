package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/internal/bytesize"
)

// A table has a line for each label, in the order in which the labels first came.
type table struct {
	titles, labels []string
	cells          map[string][]string
}

// add appends cells to the line of a label.
func (t *table) add(label string, cells ...string) {
	if t.cells == nil {
		t.cells = make(map[string][]string)
	}
	if t.cells[label] == nil {
		t.labels = append(t.labels, label)
	}
	t.cells[label] = append(t.cells[label], cells...)
}

func (t *table) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "| | %s |\n|---|%s\n", strings.Join(t.titles, " | "), strings.Repeat("--:|", len(t.titles)))
	for _, label := range t.labels {
		fmt.Fprintf(&text, "| %s | %s |\n", label, strings.Join(t.cells[label], " | "))
	}
	return text.String()
}

// jobTitle names a number of ranks, or a layout of hosts such as 2x4, with any flags that follow.
func jobTitle(job string) string {
	if strings.Contains(job, "x") {
		return job
	}
	return jobRanks(job)
}

func jobRanks(job string) string {
	if ranks, flags, ok := strings.Cut(job, " "); ok {
		return ranks + " ranks and " + code(flags)
	}
	return job + " ranks"
}

func code(name string) string { return "`" + name + "`" }

func commandBlock(words []string) string { return "```\n" + strings.Join(words, " ") + "\n```\n\n" }

func ratio(row bench.Row) float64 { return row.PeerMicros / row.Micros }

func meanRatio(r *bench.Report) float64 {
	mean, _ := r.MeanRatio()
	return mean
}

// ratios is a sweep's cell: the mean over its sizes, and then the worst size, so that no loss is hidden.
func ratios(r *bench.Report) string {
	worst := math.Inf(1)
	for _, row := range r.Rows {
		worst = min(worst, ratio(row))
	}
	return fmt.Sprintf("%.2f (%.2f)", meanRatio(r), worst)
}

// ends returns the shortest size of a sweep and the longest.
func ends(r *bench.Report) [2]bench.Row { return [2]bench.Row{r.Rows[0], r.Rows[len(r.Rows)-1]} }

// caption names the hardware and the peer, and gives the times at the ends of one sweep as a scale for a table's ratios.
// floors is empty, or has one for each end.
func caption(r *bench.Report, collective, job string, floors ...float64) string {
	var times []string
	for i, row := range ends(r) {
		others := "peer " + micros(row.PeerMicros)
		if len(floors) > 0 {
			others += ", floor " + micros(floors[i])
		}
		times = append(times, fmt.Sprintf("%s µs at %s (%s)", micros(row.Micros), bytesize.Format(row.Bytes), others))
	}
	return fmt.Sprintf("\nOn %s, against %s. With %s, %s takes %s.\n", r.Hardware, r.Peer, jobRanks(job), code(collective), strings.Join(times, " and "))
}

func micros(t float64) string {
	if t < 99.95 {
		return strconv.FormatFloat(t, 'f', 1, 64)
	}
	return message.NewPrinter(language.English).Sprintf("%.0f", t)
}
