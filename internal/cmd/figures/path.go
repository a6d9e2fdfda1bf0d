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
	// runs is how many sweeps of each kind are made, of which the median is published. The table
	// has every step'th size of the first type.
	runs, step int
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
		{name: "host-nvl", flags: hostFlags, floor: memoryFloor, ranks: pair, types: hostTypes, runs: 5, step: 1},
		{name: "host-tcp", flags: hostFlags + " --nic tcp", floor: socketFloor, ranks: pair, types: hostTypes, runs: 5, step: 1},
		{name: "gpu-nvl", flags: nvlFlags, floor: deviceFloor, ranks: gpuRanks, types: gpuTypes, runs: 1, step: 3},
		{name: "gpu-registered", flags: nvlFlags + " -R 2", floor: deviceFloor, ranks: gpuRanks, types: gpuTypes, runs: 1, step: 3},
		{name: "gpu-graphs", flags: gpuFlags + "-e 64K -f 2 -n 50 -G 4", or: "-R 2", floor: deviceFloor, ranks: gpuRanks, types: gpuTypes, runs: 1, step: 6},
		{
			name: "gpu-tcp", flags: gpuFlags + "-e 256M -f 4 -n 20 --round-bytes 32M --transport ibrc --nic tcp", threads: map[int]int{2: 4, 4: 2, 8: 1},
			floor: busFloor, ranks: gpuRanks, types: gpuTypes, runs: 1, step: 3,
		},
	}
)

// A collective reduces a buffer to a shard, gathers a buffer from shards, or does both.
type collective struct {
	name, title      string
	reduces, gathers bool
}

var collectives = []collective{
	{"reduce_scatter", "Reduce-scatter", true, false},
	{"all_gather", "Allgather", false, true},
	{"all_reduce", "Allreduce", true, true},
}

// plotted is the collective in which ibchan has least to gain.
const plotted = "all_gather"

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
	var blocks []block
	var plot bytes.Buffer
	for _, ranks := range p.ranks {
		b := block{ranks: ranks}
		for _, c := range collectives {
			col, err := p.measure(ctx, c, ranks)
			if err == nil && c.name == plotted && ranks == p.ranks[len(p.ranks)/2] {
				err = col.types[0].median().Plot(&plot, "png")
			}
			if err != nil {
				return "", nil, fmt.Errorf("%s of %d ranks: %w", c.name, ranks, err)
			}
			b.columns = append(b.columns, col)
		}
		blocks = append(blocks, b)
	}
	return p.section(blocks), plot.Bytes(), nil
}

func (p path) measure(ctx context.Context, c collective, ranks int) (column, error) {
	col := column{collective: c, types: make([]sweeps, len(p.types)), floors: make(map[int]float64)}
	for range p.runs {
		for i, typ := range p.types {
			report, err := p.sweep(ctx, c, ranks, typ)
			if err != nil {
				return col, err
			}
			col.types[i] = append(col.types[i], report)
		}
		// A shared host's speed drifts, so the floors are taken beside every sweep.
		for _, i := range p.shown(col.types[0][0]) {
			micros, err := p.floor(c.load(ranks, col.types[0][0].Rows[i].Bytes))
			if err != nil {
				return col, fmt.Errorf("floor: %w", err)
			}
			col.floors[i] = min(cmp.Or(col.floors[i], micros), micros)
		}
	}
	for _, runs := range col.types {
		slices.SortFunc(runs, func(a, b *bench.Report) int { return cmp.Compare(meanRatio(a), meanRatio(b)) })
	}
	return col, nil
}

// shown lists the rows that are in the table.
func (p path) shown(r *bench.Report) (rows []int) {
	for i := 0; i < len(r.Rows); i += p.step {
		rows = append(rows, i)
	}
	return rows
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
