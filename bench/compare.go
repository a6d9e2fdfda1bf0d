package bench

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/ibchan/ibchan/internal/bytesize"
	"github.com/ibchan/ibchan/internal/stderr"
)

// Results are the reports of one run, such as a file holds, under a name for tables and plots.
type Results struct {
	Name    string
	Reports []*Report
}

// A Comparison has the sweeps of two runs side by side. It may be used concurrently.
type Comparison struct {
	names [2]string
	pairs [][2]*Report
	// alone has each run's sweeps that have no partner in the other.
	alone [2][]*Report
}

// Compare pairs sweeps that have the same collective, root and algorithm. Where each run has just one sweep of a
// collective, those two are paired whatever their roots and algorithms. If no two rows are then of the same
// size, type and operator, the error is [ibchan.ErrInvalid].
//
// A row that cycles have repeated counts with its median.
func Compare(a, b Results) (*Comparison, error) {
	if slices.Contains(a.Reports, nil) || slices.Contains(b.Reports, nil) {
		return nil, invalid("a report is nil")
	}
	c := &Comparison{names: [2]string{stderr.Printable(a.Name), stderr.Printable(b.Name)}}
	c.alone[1] = slices.Clone(b.Reports)
	shared := false
	for _, x := range a.Reports {
		only := a.sweepsOf(x.Collective) == 1 && b.sweepsOf(x.Collective) == 1
		i := slices.IndexFunc(c.alone[1], func(y *Report) bool { return x.Collective == y.Collective && (only || x.name() == y.name()) })
		if i < 0 {
			c.alone[0] = append(c.alone[0], x)
			continue
		}
		pair := [2]*Report{x, c.alone[1][i]}
		c.pairs, c.alone[1] = append(c.pairs, pair), slices.Delete(c.alone[1], i, i+1)
		shared = shared || slices.ContainsFunc(linesOf(pair), func(l line) bool { return l.rows[0] != nil && l.rows[1] != nil })
	}
	if !shared {
		return nil, invalid("no row is in both: %s has %s, and %s has %s", c.names[0], a.contents(), c.names[1], b.contents())
	}
	return c, nil
}

func (r Results) sweepsOf(c Collective) (n int) {
	for _, report := range r.Reports {
		if report.Collective == c {
			n++
		}
	}
	return n
}

// contents says in a bounded line what was measured.
func (r Results) contents() string {
	var sweeps []string
	for _, report := range r.Reports {
		text := report.name() + " with no rows"
		if rows := report.Rows; len(rows) > 0 {
			text = fmt.Sprintf("%s (%s, %s to %s)", report.name(), rows[0].kind(), bytesize.Format(rows[0].Bytes), bytesize.Format(rows[len(rows)-1].Bytes))
		}
		sweeps = append(sweeps, text)
	}
	return stderr.Printable(fmt.Sprintf("%.300s", cmp.Or(strings.Join(sweeps, ", "), "no sweeps")))
}

// A line is a size, type and operator, with each run's rows for it. Cycles give several.
type line struct {
	bytes   int
	typ, op string
	rows    [2][]Row
}

// linesOf puts the types and operators in the order in which they ran, and each one's sizes in rising order.
func linesOf(pair [2]*Report) (lines []line) {
	type key struct {
		kind  string
		bytes int
	}
	places, order := map[key]int{}, map[string]int{}
	for side, r := range pair {
		for _, row := range r.Rows {
			if _, seen := order[row.Type+row.Op]; !seen {
				order[row.Type+row.Op] = len(order)
			}
			i, seen := places[key{row.kind(), row.Bytes}]
			if !seen {
				i, lines = len(lines), append(lines, line{bytes: row.Bytes, typ: row.Type, op: row.Op})
				places[key{row.kind(), row.Bytes}] = i
			}
			lines[i].rows[side] = append(lines[i].rows[side], row)
		}
	}
	slices.SortFunc(lines, func(x, y line) int { return cmp.Or(order[x.typ+x.op]-order[y.typ+y.op], cmp.Compare(x.bytes, y.bytes)) })
	return lines
}

// medians returns those of a figure in the two runs, or NaN for a run that lacks it.
func (l line) medians(figure func(Row) float64) (a, b float64) {
	of := func(rows []Row) float64 {
		var values []float64
		for _, row := range rows {
			values = append(values, figure(row))
		}
		if values == nil {
			return math.NaN()
		}
		return median(values)
	}
	return of(l.rows[0]), of(l.rows[1])
}

func (l line) algorithm(side int) string {
	if l.rows[side] == nil {
		return absent
	}
	return stderr.Printable(l.rows[side][0].Algo)
}

// WriteTable writes, for each pair of sweeps, how they ran and then their rows. A ratio is the first run's time over the second's.
func (c *Comparison) WriteTable(w io.Writer) error {
	var text strings.Builder
	fmt.Fprintf(&text, "# A is %s and B is %s. A ratio is A's time over B's, so above 1 B is faster.\n", c.names[0], c.names[1])
	for _, pair := range c.pairs {
		writeSettings(&text, pair)
		writeLines(&text, pair)
	}
	for side, reports := range c.alone {
		for _, r := range reports {
			fmt.Fprintf(&text, "# Only in %c: %s; %s\n", 'A'+side, stderr.Printable(r.name()), r.verdict())
		}
	}
	_, err := io.WriteString(w, text.String())
	return err
}

// settings has labels, and what a reader must know of a sweep before trusting a ratio.
func (r *Report) settings() [][2]string {
	calls := []string{fmt.Sprintf("median of %s of %d", counted(r.Rounds, "round", "s"), r.Iters)}
	for _, note := range r.timingNotes() {
		calls = append(calls, note[1])
	}
	memory, path := string(r.Memory)+" memory", r.path()
	if r.Registered {
		memory = "registered " + memory
	}
	if r.Modelled {
		path += "; " + modelWarning
	}
	return [][2]string{
		{"sweep", r.name()}, {"release", cmp.Or(r.Release, "not recorded")}, {"date", cmp.Or(r.date(), "not recorded")},
		{"ranks", fmt.Sprintf("%d in %s, %s", r.Ranks, counted(r.Processes, "process", "es"), memory)},
		{"hardware", r.hardware()}, {"transport", path}, {"geometry", r.geometry()}, {"calls", strings.Join(calls, "; ")}, {"results", r.verdict()},
	}
}

// verdict says whether the results were right, and whether the sweep ran to its end.
func (r *Report) verdict() string {
	text := "no wrong elements"
	if ours, _ := r.wrong(); ours > 0 {
		text = fmt.Sprintf("%d WRONG", ours)
	} else if len(r.Rows) == 0 || slices.ContainsFunc(r.Rows, func(row Row) bool { return row.Wrong == nil }) {
		text = "not checked"
	}
	if r.Error != "" {
		text += "; ended early: " + stderr.Printable(r.Error)
	}
	return text
}

// writeSettings gives a setting one line where the runs agree, and two where they differ.
func writeSettings(w io.Writer, pair [2]*Report) {
	fmt.Fprintln(w, "#")
	theirs := pair[1].settings()
	for i, setting := range pair[0].settings() {
		if a, b := stderr.Printable(setting[1]), stderr.Printable(theirs[i][1]); a == b {
			fmt.Fprintf(w, "# %-10s %s\n", setting[0], a)
		} else {
			fmt.Fprintf(w, "# %-10s A: %s\n# %10s B: %s\n", setting[0], a, "", b)
		}
	}
}

func writeLines(w *strings.Builder, pair [2]*Report) {
	cell := func(x float64) string {
		if math.IsNaN(x) {
			return absent
		}
		return fit(x, 7)
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(table, "size\ttype\tredop\ttime A\ttime B\tratio\tbusbw A\tbusbw B\tin place A\tin place B\tratio\talgo A\talgo B\t\n",
		"(B)\t\t\t(us)\t(us)\t\t(GB/s)\t(GB/s)\t(us)\t(us)\t\t\t\t\n")
	logs, rows := 0.0, 0
	for _, l := range linesOf(pair) {
		a, b := l.medians(func(row Row) float64 { return row.Micros })
		busA, busB := l.medians(func(row Row) float64 { return row.BusBW })
		inA, inB := l.medians(func(row Row) float64 { return cmp.Or(row.InPlace, &Result{Micros: math.NaN()}).Micros })
		fmt.Fprintf(table, "%d\t%s\t%s\t", l.bytes, stderr.Printable(l.typ), stderr.Printable(l.op))
		for _, x := range []float64{a, b, a / b, busA, busB, inA, inB, inA / inB} {
			fmt.Fprint(table, cell(x), "\t")
		}
		fmt.Fprintf(table, "%s\t%s\t\n", l.algorithm(0), l.algorithm(1))
		if !math.IsNaN(a/b) && (l.bytes > 0 || pair[0].Collective == Barrier) {
			logs, rows = logs+math.Log(a/b), rows+1
		}
	}
	_ = table.Flush() // A Builder never fails.
	lines := strings.SplitAfterN(text.String(), "\n", 3)
	fmt.Fprintf(w, "#\n#%s#%s\n%s", lines[0][1:], strings.TrimRight(lines[1][1:], " \n"), lines[2])
	if rows > 0 {
		fmt.Fprintf(w, "# A's time / B's time : %.3f (geometric mean of %s, out of place)\n", math.Exp(logs/float64(rows)), counted(rows, "row", "s"))
	}
}

// Plot draws the paired sweeps as [Plot] does, with the second run's curves dashed.
func (c *Comparison) Plot(w io.Writer, format string) error {
	var charts charts
	for _, pair := range c.pairs {
		chart := charts.of(pair[0].Collective, func() string {
			return fmt.Sprintf("%s: %s\n%s: %s", c.names[0], pair[0].title("; "), c.names[1], pair[1].title("; "))
		})
		for side, r := range pair {
			for _, row := range r.Rows {
				chart.add(fmt.Sprintf("%s%s", c.names[side], r.variant()), side == 1, r, row, row.Micros)
			}
		}
	}
	return charts.draw(w, format)
}
