package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/internal/dtype"
	"github.com/ibchan/ibchan/internal/env"
	"github.com/ibchan/ibchan/trace"
)

// A benchmark is what the flags of ibchan bench ask for.
type benchmark struct {
	options       bench.Options
	lists         bench.Suite // without its Options
	config        ibchan.Config
	ranks         int                   // to start here; 0 makes this process part of a launcher's job
	hosts         int                   // that those pose as
	perProcess    int                   // ranks, by -t and -g
	device        string                // from NCCL_TESTS_DEVICE
	color         func(process int) int // nil unless NCCL_TESTS_SPLIT deals the processes into groups
	flaps         int
	inProcess     bool
	model         bool
	testVariables bool // Those of nccl-tests apply, as they do not to a search.
	nicGiven      bool // by the flag, and not by the variable
	outputs       []string
	plot          string
	trace         string
	recorder      *trace.Recorder // of this process's ranks; nil without --trace

	// As typed, until resolve.
	types, ops, algo, plan, nic string
	wire                        string
	register, threads, gpus     int
	seconds                     float64
	numbered                    numbered

	failure rankFailure
}

func newBenchmark() *benchmark { return &benchmark{options: bench.Defaults(""), testVariables: true} }

func (b *benchmark) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench COLLECTIVE[,...]",
		Short: "Measure and check a collective over a sweep of sizes",
		Long: `Measure and check a collective over a sweep of sizes, with the flags and the table of nccl-tests.

COLLECTIVE is one of these, or all for those up to barrier:
  ` + collectiveNames() + `

The collectives, -d, -o and --algo take lists with commas, and every combination is swept.

Give --ranks to start a job on this host. Without it, this process is part of a job that ibchan run,
mpirun, srun or torchrun started, or else the whole job. Sizes are bytes, with K, M and G as powers of 1024:
8, 1k, 32MB, 1.5G, 4MiB.

A flag for the path, the algorithm or the geometry comes before its variable, such as IBCHAN_TRANSPORT.`,
		Example: `  ibchan bench reduce_scatter --ranks 4 -b 1K -e 64M -f 2
  ibchan bench all_gather --ranks 8 --memory gpu -b 1K -e 2G -f 2 --vs nccl --plot sweep.png
  ibchan bench all_reduce --ranks 4 --hosts 2 --algo two_level -b 1K -e 64M -f 4
  ibchan bench all_reduce,all_gather -g 4 -d half,float --algo auto,ring -b 8 -e 16M -f 4 -J out.csv
  ibchan bench put --ranks 2 --transport ibgda --nic sim -b 8 -e 1M -f 8 --vs ibrc`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := b.resolve(args, cmd.Flags().Changed); err != nil {
				return err
			}
			return b.start(cmd.Context(), b.checkOutputs, b.sweep)
		},
	}
	cmd.SetUsageFunc(usageInSections(map[string]string{
		"minbytes": "The sweep", "ranks": "Ranks", "transport": "Paths", "algo": "Algorithms",
		"channels": geometryHeading, "vs": "Comparisons and output",
		"report_cputime": "More in the table", "parallel_init": "Taken for nccl-tests' sake",
	}))
	f, o := cmd.Flags(), &b.options
	b.addJobFlags(f, "o")
	f.StringVar(&b.algo, "algo", "auto", "a list of auto and those that the collective has, or all: "+algorithmNames())
	f.StringVar(&b.plan, "plan", "", "run the plan in `FILE.json`, or a built-in one such as all_reduce/ring")
	b.addGeometryFlags(f)
	f.StringVar((*string)(&o.Peer), "vs", "", "compare with a `peer`: nccl, mpi, or ibrc beside --transport ibgda")
	f.StringVar((*string)(&o.PeerAlgorithm), "peer-algo", "", "NCCL's `setting`: default, ring, pat, or the best of them at each size (default best)")
	f.Var((*blocks)(&o.PeerBlocks), "peer-blocks", "blocks in NCCL's kernels: a number, or the best that fits at each size (default best, or --channels if given)")
	f.StringVar(&o.CLibrary, "c-library", "", "call ibchan through its C library, this `FILE`, as NCCL is called")
	f.StringArrayVarP(&b.outputs, "output_file", "J", nil, "write the report to `FILE`, a .json or .csv; give it twice for both")
	f.StringVar(&b.plot, "plot", "", "draw the sweep in `FILE`, a .png or .svg")
	f.IntVar(&b.flaps, "flaps", 0, "try failover: rank 0 takes a port for down up to this many times during the sweep, which spoils its times")
	f.StringVar(&b.trace, "trace", "", "write all ranks' timeline for Perfetto to `FILE.json`, and name the slowest rank")
	b.addColumnFlags(f)
	b.addNCCLsOwnFlags(f)
	return cmd
}

// addJobFlags adds those of the sweep, the ranks and the paths. shortOp is the letter of --op, if it has one.
func (b *benchmark) addJobFlags(f *pflag.FlagSet, shortOp string) {
	o, c := &b.options, &b.config
	f.SortFlags = false
	f.VarP((*size)(&o.MinBytes), "minbytes", "b", "first size")
	f.VarP((*size)(&o.MaxBytes), "maxbytes", "e", "last size")
	f.VarP((*size)(&o.StepBytes), "stepbytes", "i", "add this to the size at each step")
	f.IntVarP(&o.StepFactor, "stepfactor", "f", o.StepFactor, "multiply the size by this at each step; above 1 it overrides -i")
	f.IntVarP(&o.Iters, "iters", "n", o.Iters, "calls in a timed round")
	f.IntVarP(&o.AggIters, "agg_iters", "m", 1, "make each call this many, in one group; a time is still that of one")
	f.IntVarP(&o.Warmup, "warmup_iters", "w", o.Warmup, "untimed calls before the rounds")
	f.IntVar(&o.Rounds, "rounds", o.Rounds, "timed rounds, of which the median counts")
	f.Var((*size)(&o.RoundBytes), "round-bytes", "give a round fewer calls where their sizes would add up to more than this")
	f.IntVarP(&o.Checks, "check", "c", o.Checks, "checked calls at each size; 0 checks nothing")
	f.IntVarP(&o.Replays, "cudagraph", "G", 0, "capture a round's calls in a CUDA graph, and replay it this many times")
	f.StringVarP(&b.types, "datatype", "d", "float", "a list of "+typeNames()+", or all")
	f.StringVarP(&b.ops, "op", shortOp, "sum", "a list of sum, prod, max, min, avg, or all")
	f.IntVar(&o.Pages, "pages", 0, "pages in a request of write_pages or read_pages, where a size is one page (default 64)")
	f.IntVar(&o.Hidden, "hidden", 0, "elements in a token of all_reduce_norm (default 4096) or dispatch_combine (default 7168)")
	f.StringVar(&b.wire, "wire", "", "`bfloat16` has reduce_scatter or all_reduce send float as that, rounded stochastically")
	f.IntVar(&o.Experts, "experts", 0, "experts of all ranks in dispatch_combine (default 256)")
	f.IntVar(&o.TopK, "top-k", 0, "experts that a token names in dispatch_combine (default 8)")
	f.VarP(root{&o.Root, &b.lists.AllRoots}, "root", "r", "root rank, or all, for a collective that has one")
	f.IntVarP(&b.register, "local_register", "R", 0, "1 or 2 registers the buffers as windows, and NCCL's as symmetric ones")
	f.IntVarP(&o.Unalign, "unalign", "u", 0, "shift the buffers by this many elements")
	f.Float64VarP(&b.seconds, "timeout", "T", 60, "`seconds` that a wait may take; 0 is the library's 10 minutes")
	b.addTimingFlags(f)

	f.IntVar(&b.ranks, "ranks", 0, "start this many ranks on this host (default: be part of the launcher's job)")
	f.IntVarP(&b.gpus, "ngpus", "g", 1, "ranks in each process, which take the GPUs in turn")
	f.IntVarP(&b.threads, "nthreads", "t", 1, "multiplies -g; every rank has a goroutine of its own")
	f.IntVar(&b.hosts, "hosts", 0, "pose those ranks as this many hosts, with a NIC between them")
	f.BoolVar(&b.inProcess, "in-process", false, "make the ranks goroutines, not processes")
	f.Var(memoryFlag{choose(&c.Memory, ibchan.HostMemory, ibchan.GPUMemory), &b.numbered.memory}, "memory", "where the buffers live; auto takes a GPU if there is one")
	f.StringVar(&c.GPU, "gpu", "", "`ordinal` or UUID of the GPU (default: by local rank)")
	f.Var(choose(&c.Transport, env.Transports[ibchan.Transport]()...), "transport", "nvl is peer-mapped memory, ibrc a NIC behind a proxy, and ibgda an mlx5 NIC without one; with nvl+, those serve only the peers that nvl cannot reach; auto is nvl+ibrc")
	f.Var(choose(&b.nic, env.NICs()...), "nic", "verbs is InfiniBand or RoCE, tcp is sockets, and sim is simulated and implies --in-process; ibgda is modelled on tcp and sim")
	f.BoolVar(&b.model, "model", false, "run ibgda on a software model of mlx5 in front of any NIC, verbs included")
	f.Var(choose(&c.Doorbell, env.Doorbells[ibchan.Doorbell]()...), "doorbell", "who rings for ibgda: a channel's owner, or a proxy")
	f.Var(choose(&c.Rings, ibchan.HostMemory, ibchan.GPUMemory), "rings", "where the rings that a NIC fills live")
}

const geometryHeading = "Geometry (unless given, the library chooses)"

func (b *benchmark) addGeometryFlags(f *pflag.FlagSet) {
	c := &b.config
	f.IntVar(&c.Geometry.Channels, "channels", 0, "channels to each peer, and blocks in a kernel")
	f.Var((*size)(&c.Geometry.ChannelBytes), "channel-bytes", "size of a channel's ring")
	f.IntVar(&c.Geometry.Depth, "depth", 0, "slots in a ring")
	f.IntVar(&c.Geometry.QPsPerConnection, "qps", 0, "queue pairs (QPs) in a connection")
	f.IntVar(&c.Geometry.QueueDepth, "queue-depth", 0, "operations that a sender may have outstanding on a NIC")
	f.IntVar(&c.Proxies, "proxies", 0, "proxy goroutines a rank")
}

func typeNames() string {
	var names []string
	for _, t := range dtype.ByNCCL[dtype.Type]() {
		names = append(names, t.BenchName())
	}
	return strings.Join(names, ", ")
}

// checkCLibrary refuses the flags that configure a communicator, since they do not reach the one that the C library makes.
func (b *benchmark) checkCLibrary(given func(flag string) bool) error {
	flags := []string{
		"hosts", "transport", "nic", "model", "doorbell", "rings", "flaps", "trace",
		"channels", "channel-bytes", "depth", "qps", "queue-depth", "proxies",
	}
	if i := slices.IndexFunc(flags, given); i >= 0 && b.options.CLibrary != "" {
		return fmt.Errorf("--%s does not reach the C library, which only variables configure", flags[i])
	}
	return nil
}

// resolve checks the arguments and the flags, and works out what they imply.
func (b *benchmark) resolve(args []string, given func(flag string) bool) (err error) {
	o, c := &b.options, &b.config
	if err := cmp.Or(b.resolveLists(args), b.resolveNumbered(), b.resolveRanks(given("ranks"))); err != nil {
		return err
	}
	if !given("datatype") && slices.ContainsFunc(b.lists.Collectives, func(c bench.Collective) bool { return !slices.Equal(bench.Defaults(c).Types, o.Types) }) {
		o.Types = nil // Each collective takes its own default.
	}
	if given("wire") {
		if o.Wire, err = ibchan.ParseDataType(b.wire); err != nil {
			return fmt.Errorf("--wire: %w", err)
		}
	}
	// A lone -b or -e that passes the other's default takes it along.
	if !given("maxbytes") {
		o.MaxBytes = max(o.MaxBytes, o.MinBytes)
	} else if !given("minbytes") {
		o.MinBytes = min(o.MinBytes, o.MaxBytes)
	}
	if err := b.resolveHosts(given("hosts")); err != nil {
		return err
	}
	if err := b.resolveVariables(given); err != nil {
		return err
	}
	if err := b.resolvePath(); err != nil {
		return err
	}
	if err := b.checkCLibrary(given); err != nil {
		return err
	}
	needsGPU := o.Peer == bench.NCCL || o.CLibrary != "" || c.GPU != "" || c.Rings == ibchan.GPUMemory
	if needsGPU && c.Memory == "" {
		c.Memory = ibchan.GPUMemory
	}
	if err := b.resolveMPI(); err != nil {
		return err
	}
	if o.Peer == bench.NCCL && !given("peer-blocks") && !given("channels") {
		o.PeerBlocks = bench.BestBlocks
	}
	b.lists.AllAlgorithms = env.Normalize(b.algo) == all
	if b.testVariables {
		if err := b.resolveTestVariables(); err != nil {
			return err
		}
	}
	if err := b.resolveAlgorithm(given("root")); err != nil {
		return err
	}
	// The flags have their defaults already, so a zero was asked for. That of -f turns it off, as the default does.
	for _, n := range []*int{&o.MaxBytes, &o.StepBytes, &o.Warmup, &o.Iters, &o.Rounds, &o.Checks} {
		*n = cmp.Or(*n, bench.None)
	}
	if err := b.suite().Validate(b.groupSize()); err != nil {
		return err
	}
	for _, flag := range []struct {
		name  string
		value int
	}{
		{"channels", c.Geometry.Channels}, {"channel-bytes", c.Geometry.ChannelBytes}, {"depth", c.Geometry.Depth},
		{"qps", c.Geometry.QPsPerConnection}, {"queue-depth", c.Geometry.QueueDepth}, {"proxies", c.Proxies}, {"agg_iters", o.AggIters},
	} {
		if given(flag.name) && flag.value < 1 {
			return fmt.Errorf("--%s must be 1 or more", flag.name)
		}
	}
	switch {
	case needsGPU && c.Memory == ibchan.HostMemory:
		return errors.New("--vs nccl, --c-library, --gpu and --rings gpu need --memory gpu")
	case b.inProcess && b.ranks == 0 && b.size() > 1:
		return errors.New("--in-process and --nic sim cannot span a launcher's processes: use --ranks with no launcher")
	case b.flaps < 0:
		return fmt.Errorf("--flaps is %d: use 0 or more", b.flaps)
	case !(b.seconds >= 0 && b.seconds <= math.MaxInt32):
		return fmt.Errorf("-T %v is not a number of seconds", b.seconds)
	}
	if b.trace != "" {
		b.recorder = new(trace.Recorder)
		c.Profiler = b.recorder
	}
	o.Timeout = time.Duration(b.seconds * float64(time.Second))
	c.Timeout, o.Table, o.Progress = o.Timeout, os.Stdout, os.Stderr
	return nil
}
