package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/bench"
)

// pytorchCases are the table's columns, as ranks, type and mode. The last one gives the caption.
var pytorchCases = []string{"2,float32,eager", "3,int8,odd", "4,float32,coalesced", "4,bfloat16,graph", "8,bfloat16,eager"}

// A pytorchJob is what the script measured on one library.
type pytorchJob struct {
	Hardware, Library string
	Rows              []struct {
		Case, Collective string
		Bytes            int
		Micros           float64 `json:"time_us"`
	}
}

func pytorchArgs(library string, cases ...string) []string {
	return append([]string{"--master-addr", "127.0.0.1", "--nproc-per-node", "8", "scripts/collectives-pytorch.py", library}, cases...)
}

// runPyTorch fails if a result is wrong or another library ran, since the script does.
func runPyTorch(ctx context.Context, library, path string) (job pytorchJob, err error) {
	if path, err = filepath.Abs(path); err != nil {
		return job, err
	}
	env := append(sharedGPU(), "LD_PRELOAD="+path, "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1")
	text, err := runForFile(ctx, env, func(file string) []string {
		return slices.Concat([]string{*torchrun}, pytorchArgs(library, pytorchCases...), []string{"--output", file})
	})
	if err != nil {
		return job, fmt.Errorf("on %s: %w", library, err)
	}
	err = json.Unmarshal(text, &job)
	return job, err
}

func pytorchSection(ctx context.Context) (string, []byte, error) {
	peer := os.Getenv("IBCHAN_LIBNCCL")
	if peer == "" {
		return "", nil, errors.New("set IBCHAN_LIBNCCL to the path of NCCL 2.30 or later")
	}
	ours, err := runPyTorch(ctx, "ibchan", cLibrary)
	if err != nil {
		return "", nil, err
	}
	theirs, err := runPyTorch(ctx, "nccl", peer)
	if err != nil {
		return "", nil, err
	}
	if len(ours.Rows) != len(theirs.Rows) {
		return "", nil, fmt.Errorf("ibchan has %d times, but NCCL has %d", len(ours.Rows), len(theirs.Rows))
	}
	var t table
	var times string
	for _, name := range pytorchCases {
		ranks, rest, _ := strings.Cut(name, ",")
		t.titles = append(t.titles, jobTitle(ranks)+", "+strings.ReplaceAll(rest, ",", ", "))
		for _, collective := range onOneHost {
			report := ours.beside(theirs, name, collective)
			if report.Rows == nil {
				t.add(code(collective), "")
				continue
			}
			t.add(code(collective), ratios(report))
			if collective == timed {
				times = caption(report, collective, ranks)
			}
		}
	}
	line := append([]string{"LD_PRELOAD=" + cLibrary, "torchrun"}, pytorchArgs("ibchan", pytorchCases[0])...)
	return commandBlock(line) + t.String() + times, nil, nil
}

// beside returns a collective's sweep in one case, with the times of another job of the same cases as the peer's.
func (j pytorchJob) beside(peer pytorchJob, name, collective string) *bench.Report {
	report := &bench.Report{Hardware: j.Hardware, Peer: peer.Library}
	for i, row := range j.Rows {
		if row.Case == name && row.Collective == collective {
			report.Rows = append(report.Rows, bench.Row{Bytes: row.Bytes, Result: bench.Result{Micros: row.Micros}, PeerMicros: peer.Rows[i].Micros})
		}
	}
	return report
}
