package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/bench"
)

// runBench sweeps collectives in one job, and returns a report for each. It fails if any result is wrong, since the
// command does. A launcher, if there is one, starts the command.
func runBench(ctx context.Context, env, collectives, args []string, launcher ...string) ([]*bench.Report, error) {
	text, err := runForFile(ctx, env, func(file string) []string {
		return slices.Concat(launcher, []string{*command, "bench", "-J", file, strings.Join(collectives, ",")}, args)
	})
	if err != nil {
		return nil, err
	}
	reports := make([]*bench.Report, 1)
	if len(collectives) == 1 {
		return reports, json.Unmarshal(text, &reports[0])
	}
	err = json.Unmarshal(text, &reports)
	return reports, err
}

// runForFile runs a command that writes a JSON file, and returns what it wrote.
func runForFile(ctx context.Context, env []string, commandLine func(file string) []string) (_ []byte, err error) {
	dir, err := os.MkdirTemp("", "figures")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	file := filepath.Join(dir, "report.json")
	line := commandLine(file)
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return nil, err
	}
	return os.ReadFile(file)
}
