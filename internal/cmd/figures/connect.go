package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/ibchan/ibchan"
	builtin "github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/nccl"
	"github.com/ibchan/ibchan/internal/cli/launch"
)

// The blocks are the default for so many ranks on an H100, and the most that fit NCCL.
const connectRanks, connectBlocks = 8, 16

// A start is what one library took to make its first communicator.
type start struct {
	Hardware string
	Millis   float64
	MiB      float64 // of GPU memory, for each rank
}

func connectSection(ctx context.Context) (string, []byte, error) {
	var millis, mib [2][]float64
	var hardware string
	for i := range 2 * alternations {
		s, err := timeStart(ctx, []string{"ibchan", "nccl"}[i%2])
		if err != nil {
			return "", nil, err
		}
		millis[i%2], mib[i%2], hardware = append(millis[i%2], s.Millis), append(mib[i%2], s.MiB), s.Hardware
	}
	line := func(label string, figures [2][]float64) string {
		ours, theirs := median(figures[0]), median(figures[1])
		return fmt.Sprintf("| %s | %.0f | %.0f | **%.2f** |\n", label, ours, theirs, theirs/ours)
	}
	return fmt.Sprintf("| On %s | ibchan | NCCL | NCCL / ibchan |\n|---|--:|--:|--:|\n", hardware) +
		line("ms", millis) + line("MiB of GPU memory a rank", mib), nil, nil
}

// sharedGPU returns the variables of a job whose ranks share this host's GPU.
func sharedGPU() []string {
	env := []string{"NCCL_IB_DISABLE=1"}
	for name, value := range nccl.SharedGPU {
		env = append(env, name+"="+value)
	}
	return env
}

func timeStart(ctx context.Context, library string) (s start, err error) {
	self, err := os.Executable()
	if err != nil {
		return s, err
	}
	var out bytes.Buffer
	if err := launch.Run(ctx, launch.Job{
		Ranks: connectRanks, Path: self, Args: []string{"-connect", library}, Stdout: &out, Stderr: os.Stderr,
		Env: sharedGPU(),
	}); err != nil {
		return s, fmt.Errorf("%s: %w", library, err)
	}
	return s, json.Unmarshal(out.Bytes(), &s)
}

// A connector makes a communicator with the help of one on host memory.
type connector func(context.Context, *ibchan.Comm) (io.Closer, error)

// connectRank starts the clock once every process has its CUDA context and has opened its library.
func connectRank(ctx context.Context, library string) (err error) {
	host, err := ibchan.Connect(ctx, ibchan.Config{Memory: ibchan.HostMemory})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, host.Close()) }()
	device, err := gpu.Select("", 0)
	if err != nil {
		return err
	}
	connect := connector(connectIbchan)
	if library == "nccl" {
		if connect, err = ncclConnector(); err != nil {
			return err
		}
	}
	barrier := func() error {
		_, err := host.Exchange(ctx, nil)
		return err
	}
	free := func() (int, error) {
		err := barrier()
		n, freeErr := device.FreeBytes()
		return n, errors.Join(err, freeErr, barrier())
	}
	return device.Do(func() error {
		before, err := free()
		if err != nil {
			return err
		}
		began := time.Now()
		comm, err := connect(ctx, host)
		if err != nil {
			return err
		}
		err = barrier()
		took := time.Since(began)
		after, freeErr := free()
		if err = errors.Join(err, freeErr, comm.Close()); err != nil || host.Rank() != 0 {
			return err
		}
		return json.NewEncoder(os.Stdout).Encode(start{device.Name(), took.Seconds() * 1e3, float64(before-after) / (1 << 20) / connectRanks})
	})
}

func connectIbchan(ctx context.Context, host *ibchan.Comm) (io.Closer, error) {
	comm, err := ibchan.Connect(ctx, ibchan.Config{
		Rank: host.Rank(), Size: host.Size(), Exchange: host.Exchange, Memory: ibchan.GPUMemory, GPU: "0",
		Geometry: ibchan.Geometry{Channels: connectBlocks},
	})
	if err != nil {
		return nil, err
	}
	if _, err := builtin.New(comm); err != nil {
		return nil, errors.Join(err, comm.Close())
	}
	return comm, nil
}

func ncclConnector() (connector, error) {
	lib, err := nccl.Open()
	return func(ctx context.Context, host *ibchan.Comm) (io.Closer, error) {
		id, err := lib.SharedID(ctx, host)
		if err != nil {
			return nil, err
		}
		return lib.Connect(id, host.Rank(), host.Size(), connectBlocks)
	}, err
}
