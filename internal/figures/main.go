// Command figures measures the sweeps that docs/performance.md publishes, and rewrites their
// tables and plots. Run it in the repository's root, with the names of some paths or none.
package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/bench"
)

// A path is one table.
type path struct {
	name, flags string
	floor       floor
}

const hostFlags = "--ranks 2 --memory host -b 1K -e 256M -f 4 -n 2000 --round-bytes 128M --rounds 5 --vs mpi"

var paths = []path{
	{"host-nvl", hostFlags, memoryFloor},
	{"host-tcp", hostFlags + " --nic tcp", socketFloor},
}

// A collective is a column. Its shares are of the size, for each of two ranks.
type collective struct {
	name, title string
	// touched is what must be read or written, and sent what must reach the other rank.
	touched, sent float64
}

var collectives = []collective{
	{"reduce_scatter", "Reduce-scatter", 1.5, 0.5},
	{"all_gather", "Allgather", 1.5, 0.5},
	{"all_reduce", "Allreduce", 2, 1},
}

// plotted is the collective in which ibchan has least to gain.
const plotted = "all_gather"

var (
	ibchan = flag.String("ibchan", "bin/ibchan", "the command")
	docs   = flag.String("docs", "docs", "the folder of performance.md")
	runs   = flag.Int("runs", 5, "sweeps of each kind, of which the median is published")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := remakeAll(ctx, flag.Args())
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "figures:", err)
		os.Exit(1)
	}
}

func remakeAll(ctx context.Context, names []string) error {
	if *runs < 1 {
		return fmt.Errorf("-runs is %d, but must be 1 or more", *runs)
	}
	for _, name := range names {
		if !slices.ContainsFunc(paths, func(p path) bool { return p.name == name }) {
			return fmt.Errorf("there is no path %q", name)
		}
	}
	for _, p := range paths {
		if len(names) > 0 && !slices.Contains(names, p.name) {
			continue
		}
		if err := p.remake(ctx); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	return nil
}

func (p path) remake(ctx context.Context) error {
	var columns []column
	var plot bytes.Buffer
	for _, c := range collectives {
		col, err := p.measure(ctx, c)
		if err == nil && c.name == plotted {
			err = col.median().Plot(&plot, "png")
		}
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		columns = append(columns, col)
	}
	page := filepath.Join(*docs, "performance.md")
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	remade, err := splice(string(text), p.name, p.section(columns))
	if err != nil {
		return fmt.Errorf("%s: %w", page, err)
	}
	if err := os.WriteFile(filepath.Join(*docs, "plots", p.name+".png"), plot.Bytes(), 0o644); err != nil {
		return err
	}
	return os.WriteFile(page, []byte(remade), 0o644)
}

func (p path) measure(ctx context.Context, c collective) (column, error) {
	col := column{collective: c}
	for range *runs {
		report, err := p.sweep(ctx, c)
		if err != nil {
			return col, err
		}
		col.runs = append(col.runs, report)
		// A shared host's speed drifts, so the floors are taken beside every sweep.
		for i, row := range report.Rows {
			micros, err := p.floor(c, row.Bytes)
			if err != nil {
				return col, fmt.Errorf("floor: %w", err)
			}
			if i == len(col.floors) {
				col.floors = append(col.floors, micros)
			}
			col.floors[i] = min(col.floors[i], micros)
		}
	}
	slices.SortFunc(col.runs, func(a, b *bench.Report) int { return cmp.Compare(meanRatio(a), meanRatio(b)) })
	return col, nil
}

// sweep fails if any result is wrong, since the command does.
func (p path) sweep(ctx context.Context, c collective) (_ *bench.Report, err error) {
	dir, err := os.MkdirTemp("", "figures")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	file := filepath.Join(dir, "report.json")
	cmd := exec.CommandContext(ctx, *ibchan, slices.Concat([]string{"bench", c.name, "-J", file}, strings.Fields(p.flags))...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return nil, err
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	report := new(bench.Report)
	return report, json.Unmarshal(text, report)
}
