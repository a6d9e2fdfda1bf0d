package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/internal/benchutil/nccl"
)

// A survey is a table with a line for each collective and a column for each job. A cell is one sweep beside the peer.
type survey struct {
	name, flags string
	// A job is a number of ranks on this host or, if rate is set, a layout of shaped hosts that share its GPU.
	// Flags of its own may follow a number.
	jobs        []string
	rate        string
	collectives []string
	// With fewer cores, a sweep would time the system's scheduler.
	cores int
}

const (
	surveyHostFlags = "--memory host --vs mpi -b 1K -f 4 -n 500 --round-bytes 32M"
	surveyTCPFlags  = surveyHostFlags + " -e 64M --nic tcp"
	surveyGPUFlags  = "--memory gpu --vs nccl -T 10 -b 1K -f 4"
	surveyFewFlags  = "--memory gpu --vs nccl -T 10 -e 256M --round-bytes 256M"
	surveyCFlags    = surveyFewFlags + " -b 4K -f 16 --c-library " + cLibrary
	cLibrary        = "lib/libibchan_nccl.so"
)

var (
	surveyed   = []string{"reduce_scatter", "all_gather", "all_reduce", "broadcast", "reduce", "alltoall", "sendrecv"}
	onOneHost  = slices.Concat(surveyed[:5], []string{"gather", "scatter", "alltoall", "alltoallv", "sendrecv"})
	gpuJobs    = []string{"2", "4", "8"}
	shapedJobs = []string{"2x4", "4x2"}
	surveys    = []survey{
		{name: "host-all-nvl", flags: surveyHostFlags + " -e 256M", jobs: []string{"2"}, collectives: onOneHost[3:]},
		{name: "host-all-tcp", flags: surveyTCPFlags, jobs: []string{"2"}, collectives: surveyed[3:]},
		{name: "host-eight-nvl", flags: surveyHostFlags + " -e 256M", jobs: []string{"8"}, cores: 16, collectives: onOneHost},
		{name: "host-eight-tcp", flags: surveyTCPFlags, jobs: []string{"8"}, cores: 16, collectives: surveyed},
		{name: "gpu-all", flags: surveyGPUFlags + " -e 1G -n 50 --round-bytes 1G", jobs: gpuJobs, collectives: onOneHost},
		{name: "gpu-grouped", flags: surveyGPUFlags + " -e 64K -m 32", jobs: gpuJobs, collectives: []string{"all_reduce"}},
		{name: "gpu-long-groups", flags: surveyGPUFlags + " -e 64K -m 128", jobs: gpuJobs, collectives: []string{"all_reduce"}},
		{name: "gpu-unaligned", flags: surveyGPUFlags + " -e 256M --round-bytes 256M -d bfloat16 -u 1", jobs: []string{"3"}, collectives: surveyed[:3]},
		{name: "gpu-windows", flags: surveyGPUFlags + " -e 1G -n 50 --round-bytes 1G -R 2", jobs: gpuJobs, collectives: surveyed[:3]},
		{name: "gpu-captured", flags: surveyGPUFlags + " -e 256M --round-bytes 256M -G 2", jobs: gpuJobs, collectives: surveyed[:5]},
		{name: "gpu-int8", flags: surveyFewFlags + " -b 1001 -f 7 -d int8 -u 1", jobs: []string{"3", "8"}, collectives: surveyed[:5]},
		{name: "gpu-c-library", flags: surveyCFlags, jobs: []string{"2", "4 -d bfloat16"}, collectives: onOneHost},
		{name: "gpu-c-modes", flags: surveyCFlags, jobs: []string{"3 -G 2", "4 -e 64K -m 32", "8 -R 2"}, collectives: []string{"all_reduce"}},
		{name: "gpu-shaped", flags: "--memory gpu --vs nccl -b 4K -e 64M -f 4 --round-bytes 32M -T 10", jobs: shapedJobs, rate: "10gbit", collectives: surveyed},
	}
)

// commandLine returns the variables, the launcher and the arguments of a sweep.
func (s survey) commandLine(job string) (env, launcher, args []string) {
	args = strings.Fields(s.flags)
	if s.rate == "" {
		return nil, nil, append(args, strings.Fields("--ranks "+job)...)
	}
	// The rig names the interface.
	for _, name := range slices.Sorted(maps.Keys(nccl.SharedGPU)) {
		if name != "NCCL_SOCKET_IFNAME" {
			env = append(env, name+"="+nccl.SharedGPU[name])
		}
	}
	return env, []string{shapedRig, job, s.rate}, args
}

// sweepsInAJob returns how many collectives one job sweeps. Sweeping all saves starting again, but on shaped hosts
// NCCL sometimes hangs, so there each gets a job of its own.
func (s survey) sweepsInAJob() int {
	if s.rate != "" {
		return 1
	}
	return len(s.collectives)
}

// make goes on after a job has failed.
func (s survey) make(ctx context.Context) (string, []byte, error) {
	if runtime.NumCPU() < s.cores {
		fmt.Fprintf(os.Stderr, "figures: %s stays as it is: it needs %d cores, and there are %d\n", s.name, s.cores, runtime.NumCPU())
		return "", nil, nil
	}
	var t table
	var times string
	var failure error
	for _, job := range s.jobs {
		t.titles = append(t.titles, jobTitle(job))
		env, launcher, args := s.commandLine(job)
		for together := range slices.Chunk(s.collectives, s.sweepsInAJob()) {
			reports, err := runBench(ctx, env, together, args, launcher...)
			for i, collective := range together {
				if err != nil {
					failure = fmt.Errorf("%s of %s ranks: %w", strings.Join(together, ","), job, err)
					t.add(code(collective), "failed")
					continue
				}
				t.add(code(collective), ratios(reports[i]))
				if times == "" || collective == timed {
					times = caption(reports[i], collective, job)
				}
			}
		}
	}
	if times == "" || ctx.Err() != nil {
		return "", nil, failure
	}
	env, launcher, args := s.commandLine(s.jobs[0])
	return commandBlock(slices.Concat(env, launcher, []string{"ibchan", "bench", s.collectives[0]}, args)) + t.String() + times, nil, failure
}
