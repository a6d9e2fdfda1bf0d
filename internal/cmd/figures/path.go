package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/ibchan/ibchan/bench"
)

// A path is one table: each collective, for some numbers of ranks and some types.
type path struct {
	name, flags string
	floor       floor
	ranks       []int
	types       []string
	// runs is how many sweeps of each kind are made, of which the median is published.
	runs int
	// or is more flags for a second sweep. At each size the one with the lower ratio counts.
	or string
	// threads, by ranks, is how many both libraries have for their sockets.
	threads map[int]int
}

const (
	hostFlags = "--memory host -b 1K -e 256M -f 4 -n 2000 --round-bytes 128M --rounds 5 --vs mpi"
	gpuFlags  = "--memory gpu --channels 8 --vs nccl -b 1K "
	nvlFlags  = gpuFlags + "-e 2G -f 2 -n 50 --round-bytes 1G"
)

var (
	pair, hostTypes    = []int{2}, []string{"float"}
	gpuRanks, gpuTypes = []int{2, 4, 8}, []string{"float", "bfloat16"}

	paths = []path{
		{name: "host-nvl", flags: hostFlags, floor: memoryFloor, ranks: pair, types: hostTypes, runs: 5},
		{name: "host-tcp", flags: hostFlags + " --nic tcp", floor: socketFloor, ranks: pair, types: hostTypes, runs: 5},
		{name: "gpu-nvl", flags: nvlFlags, floor: deviceFloor, ranks: gpuRanks, types: gpuTypes, runs: 1},
		{name: "gpu-registered", flags: nvlFlags + " -R 2", floor: deviceFloor, ranks: gpuRanks, types: gpuTypes, runs: 1},
		{name: "gpu-graphs", flags: gpuFlags + "-e 64K -f 2 -n 50 -G 4", or: "-R 2", floor: deviceFloor, ranks: gpuRanks, types: gpuTypes, runs: 1},
		{
			name: "gpu-tcp", flags: gpuFlags + "-e 256M -f 4 -n 20 --round-bytes 32M --transport ibrc --nic tcp", threads: map[int]int{2: 4, 4: 2, 8: 1},
			floor: busFloor, ranks: gpuRanks, types: gpuTypes, runs: 1,
		},
	}
)

// A collective reduces a buffer to a shard, gathers a buffer from shards, or does both.
type collective struct {
	name             string
	reduces, gathers bool
}

var collectives = []collective{
	{"reduce_scatter", true, false},
	{"all_gather", false, true},
	{"all_reduce", true, true},
}

const (
	// plotted is the collective in which ibchan has least to gain.
	plotted = "all_gather"
	// timed is the collective whose times follow a table.
	timed = "all_reduce"
)

// A load is the bytes that each rank of a call must read, write, and send to the others.
type load struct{ ranks, size, read, written, sent int }

func (c collective) load(ranks, size int) load {
	shard := size / ranks
	l := load{ranks: ranks, size: size, read: shard, written: shard}
	if c.reduces {
		l.read, l.sent = size, size-shard
	}
	if c.gathers {
		l.written, l.sent = size, l.sent+size-shard
	}
	return l
}

func (p path) make(ctx context.Context) (string, []byte, error) {
	var t table
	var times string
	var plot bytes.Buffer
	for _, ranks := range p.ranks {
		job := strconv.Itoa(ranks)
		t.titles = append(t.titles, jobTitle(job))
		if p.runs > 1 {
			t.titles = append(t.titles, fmt.Sprintf("Range of %d sweeps", p.runs))
		}
		for _, c := range collectives {
			types, floors, err := p.measure(ctx, c, ranks)
			if err == nil && c.name == plotted && ranks == p.ranks[len(p.ranks)/2] {
				err = types[0].median().Plot(&plot, "png")
			}
			if err != nil {
				return "", nil, fmt.Errorf("%s of %d ranks: %w", c.name, ranks, err)
			}
			p.addCells(&t, c, types)
			if c.name == timed {
				times = caption(types[0].median(), c.name, job, floors[:]...)
			}
		}
	}
	env, args := p.commandLine(collectives[0], p.ranks[0], p.types[0])
	return commandBlock(slices.Concat(env, []string{"ibchan", "bench"}, args)) + t.String() + times +
		fmt.Sprintf("[Plot](plots/%s.png)\n", p.name), plot.Bytes(), nil
}

// addCells gives each type a line. That of the first type does not name it.
func (p path) addCells(t *table, c collective, types []sweeps) {
	for i, runs := range types {
		label := code(c.name)
		if i > 0 {
			label += ", " + p.types[i]
		}
		t.add(label, ratios(runs.median()))
		if p.runs > 1 {
			t.add(label, fmt.Sprintf("%.2f to %.2f", meanRatio(runs[0]), meanRatio(runs[p.runs-1])))
		}
	}
}

// sweeps are of one kind, by rising mean ratio.
type sweeps []*bench.Report

// median rounds toward the worse run.
func (s sweeps) median() *bench.Report { return s[(len(s)-1)/2] }

// measure returns the sweeps of each type and, for the timed collective, the floors of the shortest size and the longest.
func (p path) measure(ctx context.Context, c collective, ranks int) (types []sweeps, floors [2]float64, err error) {
	types = make([]sweeps, len(p.types))
	for range p.runs {
		for i, typ := range p.types {
			report, err := p.sweep(ctx, c, ranks, typ)
			if err != nil {
				return nil, floors, err
			}
			types[i] = append(types[i], report)
		}
		if c.name != timed {
			continue
		}
		// A shared host's speed drifts, so the floors are taken beside every sweep.
		for i, row := range ends(types[0][0]) {
			micros, err := p.floor(c.load(ranks, row.Bytes))
			if err != nil {
				return nil, floors, fmt.Errorf("floor: %w", err)
			}
			floors[i] = min(cmp.Or(floors[i], micros), micros)
		}
	}
	for _, runs := range types {
		slices.SortFunc(runs, func(a, b *bench.Report) int { return cmp.Compare(meanRatio(a), meanRatio(b)) })
	}
	return types, floors, nil
}

// commandLine returns the variables and the arguments of a sweep.
func (p path) commandLine(c collective, ranks int, typ string) (env, args []string) {
	args = slices.Concat([]string{c.name, "--ranks", strconv.Itoa(ranks)}, strings.Fields(p.flags))
	if len(p.types) > 1 {
		args = append(args, "-d", typ)
	}
	if n := p.threads[ranks]; n > 0 {
		env, args = []string{fmt.Sprint("NCCL_SOCKET_NTHREADS=", n)}, append(args, "--proxies", strconv.Itoa(n))
	}
	return env, args
}

func (p path) sweep(ctx context.Context, c collective, ranks int, typ string) (*bench.Report, error) {
	env, args := p.commandLine(c, ranks, typ)
	report, err := runBench(ctx, env, args)
	if err != nil || p.or == "" {
		return report, err
	}
	other, err := runBench(ctx, env, append(args, strings.Fields(p.or)...))
	if err != nil {
		return nil, err
	}
	for i, row := range other.Rows {
		if ratio(row) < ratio(report.Rows[i]) {
			report.Rows[i] = row
		}
	}
	return report, nil
}

// runBench fails if any result is wrong, since the command does. A launcher, if there is one, starts the command.
func runBench(ctx context.Context, env, args []string, launcher ...string) (_ *bench.Report, err error) {
	dir, err := os.MkdirTemp("", "figures")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	file := filepath.Join(dir, "report.json")
	line := slices.Concat(launcher, []string{*command, "bench", "-J", file}, args)
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), os.Stdout, os.Stderr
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
