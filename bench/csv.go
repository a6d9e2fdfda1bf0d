package bench

import (
	"encoding/csv"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
)

// WriteCSV writes a line of names, and then a line for each row of the reports. The names are those of the JSON, and
// are the same for all sweeps. What was not measured is empty.
func WriteCSV(w io.Writer, reports ...*Report) error {
	names, _ := csvLine(new(Report), Row{})
	lines := [][]string{names}
	for _, r := range reports {
		for _, row := range r.Rows {
			_, cells := csvLine(r, row)
			lines = append(lines, cells)
		}
	}
	return csv.NewWriter(w).WriteAll(lines)
}

func csvLine(r *Report, row Row) (names, cells []string) {
	add := func(name string, value any) { names, cells = append(names, name), append(cells, csvCell(value)) }
	addResult := func(prefix string, result *Result) {
		var values [9]any
		if result != nil {
			values = [9]any{result.Micros, result.AlgBW, result.BusBW, result.Wrong, unlessZero(result.CPUMicros)}
			if s := result.Iterations; s != nil {
				copy(values[5:], []any{s.Min, s.Max, s.P99, s.CV})
			}
		}
		for i, name := range []string{"time_us", "algbw", "busbw", "wrong", "cpu_time_us", "min_us", "max_us", "p99_us", "cv_percent"} {
			add(prefix+name, values[i])
		}
	}
	add("collective", string(r.Collective))
	add("bytes", row.Bytes)
	add("count", row.Count)
	add("type", row.Type)
	add("redop", row.Op)
	add("root", r.Root)
	add("algorithm", r.Algorithm)
	add("algo", row.Algo)
	add("protocol", row.Protocol)
	addResult("", &row.Result)
	addResult("in_place_", row.InPlace)
	add("nic_bytes", row.NICBytes)
	add("peer", r.Peer)
	add("peer_time_us", unlessZero(row.PeerMicros))
	add("peer_wrong", row.PeerWrong)
	add("peer_algo", string(row.PeerAlgo))
	add("peer_blocks", row.PeerBlocks)
	add("iters", row.Iters)
	add("agg_iters", unlessZero(r.AggIters))
	add("pages", unlessZero(r.Pages))
	add("hidden", unlessZero(r.Hidden))
	add("experts", unlessZero(r.Experts))
	add("top_k", unlessZero(r.TopK))
	add("graph_replays", r.Replays)
	add("rounds", r.Rounds)
	add("average", string(r.Average))
	add("blocking", string(r.Blocking))
	add("null_stream", r.NullStream)
	add("ranks", r.Ranks)
	add("groups", unlessZero(r.Groups))
	add("processes", r.Processes)
	add("hosts", r.Hosts)
	add("machines", r.Machines)
	add("sharing", r.Sharing)
	add("memory", string(r.Memory))
	add("registered", r.Registered)
	add("transport", r.Transport)
	add("nic", r.NIC)
	add("modelled", r.Modelled)
	add("channels", r.Geometry.Channels)
	add("hardware", r.Hardware)
	add("release", r.Release)
	add("date", r.date())
	add("error", r.Error)
	return names, cells
}

func unlessZero[T int | float64](n T) any {
	if n == 0 {
		return nil
	}
	return n
}

func csvCell(value any) string {
	switch v := value.(type) {
	case nil:
		return ""
	case *int:
		if v == nil {
			return ""
		}
		return strconv.Itoa(*v)
	case float64:
		return strconv.FormatFloat(v, 'f', -1, 64)
	case string:
		if strings.IndexAny(v, "=+-@\t\r") == 0 {
			return "'" + v // A spreadsheet would take it for a formula.
		}
	}
	return fmt.Sprint(value)
}

// date is empty for a report that has none.
func (r *Report) date() string {
	if r.Date.IsZero() {
		return ""
	}
	return r.Date.Format(time.RFC3339)
}
