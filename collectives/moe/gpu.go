package moe

import (
	"context"
	_ "embed"
	"encoding/binary"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

//go:generate go run ../../internal/cmd/cubingen kernels/moe.cu

//go:embed kernels/moe.cubins
var image []byte

//abigen:export
const (
	blockThreads = 256
	routeThreads = 512
)

//abigen:export
type (
	// gpuState is what kernels carry from call to call, so that a graph's replays stay right.
	//
	//nolint:unused // Only kernels use the fields.
	gpuState struct {
		bank uint32
		// open is the kind of the call that has begun and not ended.
		open kind
		// routed counts the blocks of kernel route that are done.
		routed uint32
		// These are the rows of the latest dispatch's output, and the most tokens of any of its sources.
		capacity, mostTokens uint32
	}

	// gpuTables has the addresses of the schedule and the state, which lie behind the near window's banks.
	gpuTables struct {
		state gpu.Ptr `cuda:"State*"`
		// routes has each source's head from the latest dispatch. The row of a choice of a local expert is its entry of
		// indexes, by source and choice, plus that of bases, by source and local expert.
		routes  gpu.Ptr
		indexes gpu.Ptr `cuda:"u32*"`
		bases   gpu.Ptr `cuda:"u32*"`

		inputs                  gpu.Ptr `cuda:"const struct Place*"`
		hosts, peers, flushed   gpu.Ptr `cuda:"const u32*"`
		peerCount, flushedCount uint32
	}

	gpuHop struct {
		sends                gpu.Ptr `cuda:"const struct Send*"`
		puts                 gpu.Ptr `cuda:"const struct Put*"`
		waits                gpu.Ptr `cuda:"const u32*"`
		sendCount, waitCount uint32
		across               bool
	}

	gpuSummation struct {
		sources, slots gpu.Ptr `cuda:"const u32*"`
		terms          gpu.Ptr `cuda:"const struct Term*"`
		count          uint32
		total          bool
	}

	// gpuArgs is the argument of every kernel.
	gpuArgs struct {
		comm      ibchan.Handle
		near, far channel.WindowHandle
		call      channel.Fingerprint
		shape     shape
		tables    gpuTables
		hop       gpuHop
		sum       gpuSummation

		in, out             gpu.Ptr
		experts, sendCounts gpu.Ptr `cuda:"const int*"`
		weights             gpu.Ptr `cuda:"const float*"`
		scales              gpu.Ptr `cuda:"float*"`
		counts              gpu.Ptr `cuda:"int*"`
		inRows, outRows     uint32
		kind                kind
		channel, steps      uint32
	}
)

// A kernel is one with the shape of its launches.
type kernel struct {
	*gpu.Kernel
	launch gpu.Launch
}

// A gpuExecutor launches a kernel for each stage. Only that of a hop waits for peers, and it has one block.
type gpuExecutor struct {
	*engine
	stager, hopper, router, gatherer, weigher, adder kernel

	args                      gpuArgs
	dispatchHops, combineHops []gpuHop
	hostSumArg, totalArg      gpuSummation
}

func newGPUExecutor(ctx context.Context, e *engine, s site) (*gpuExecutor, error) {
	x := &gpuExecutor{engine: e}
	// Loading can wait for running kernels, so it comes before the barriers below.
	if err := x.load(); err != nil {
		return nil, custom.Fail(e.comm, fmt.Errorf("loading the kernels: %w", err))
	}
	// The tables lie in a window, so that they last as long as it does. A first pass finds their size.
	tableBytes, err := largest(ctx, e.comm, x.layOut(0).size)
	if err == nil {
		err = e.openWindows(ctx, s, tableBytes)
	}
	if err != nil {
		return nil, err
	}
	tail := e.near.Span().Slice(e.banksBytes(e.nearSlots), tableBytes)
	if err := tail.Write(x.layOut(tail.Ptr).bytes); err != nil {
		return nil, custom.Fail(e.comm, err)
	}
	x.args.comm, x.args.near, x.args.far = e.comm.PreparedHandle(), e.near.Handle(), e.far.Handle()
	x.args.shape, x.args.channel = e.shape, uint32(e.channel)
	return x, nil
}

// largest returns the largest of all ranks' numbers.
func largest(ctx context.Context, comm *ibchan.Comm, mine int) (int, error) {
	all, err := comm.Exchange(ctx, binary.AppendVarint(nil, int64(mine)))
	for _, theirs := range all {
		n, _ := binary.Varint(theirs)
		mine = max(mine, int(n))
	}
	return mine, err
}

func (x *gpuExecutor) load() error {
	sharers := custom.Sharers(x.comm)
	module, err := x.comm.Device().Load(image)
	load := func(name string, blocks, threads, sharedBytes int) (k kernel) {
		resident := 0
		if err == nil {
			k.Kernel, err = module.Kernel(name)
		}
		if err == nil {
			resident, err = k.Resident(threads, sharedBytes)
		}
		// Half of a GPU can use all of its bandwidth, and leaves room for other communicators.
		blocks = max(min(blocks, resident/max(sharers, 2)), 1)
		k.launch = gpu.Launch{Blocks: blocks, Threads: threads, SharedBytes: sharedBytes, Prompt: true, Independent: true, Remote: true}
		return k
	}
	const all, warpThreads = 1 << 20, 32
	ranks := x.comm.Size()
	x.stager, x.hopper = load("stage", all, blockThreads, 4*(ranks+1)), load("hop", 1, blockThreads, 0)
	x.router = load("route", ranks, routeThreads, 4*int(x.localExperts)*routeThreads/warpThreads)
	x.gatherer, x.weigher, x.adder = load("gather", all, blockThreads, 0), load("weigh", all, blockThreads, 0), load("sum", all, blockThreads, 0)
	return err
}

// A table is size bytes at an address. Those beyond bytes are left as a new window has them, which is zero.
type table struct {
	address gpu.Ptr
	bytes   []byte
	size    int
}

// reserve returns the address of n more bytes. They take no memory here, however many a mistaken Config asks for.
func (t *table) reserve(n int) gpu.Ptr {
	first := quick.RoundUp(t.size, lineBytes)
	t.size = first + n
	return t.address + gpu.Ptr(first)
}

// add returns the address that s will have.
func add[T any](t *table, s []T) gpu.Ptr {
	b := reduce.View[byte](s)
	address := t.reserve(len(b))
	t.bytes = append(append(t.bytes, make([]byte, t.size-len(b)-len(t.bytes))...), b...)
	return address
}

// layOut returns the tables for an address, and points the arguments at them.
func (x *gpuExecutor) layOut(address gpu.Ptr) *table {
	t, ranks := &table{address: address}, x.comm.Size()
	x.args.tables = gpuTables{
		state: add(t, []gpuState{{}}), inputs: add(t, x.inputs), hosts: add(t, words(x.hostOf)),
		peers: add(t, words(x.peers)), peerCount: uint32(len(x.peers)), flushed: add(t, x.flushed), flushedCount: uint32(len(x.flushed)),
	}
	addHops := func(hops []hop) (added []gpuHop) {
		for _, h := range hops {
			added = append(added, gpuHop{add(t, h.sends), add(t, h.puts), add(t, h.waits), uint32(len(h.sends)), uint32(len(h.waits)), h.across})
		}
		return added
	}
	addSum := func(s summation, total bool) gpuSummation {
		return gpuSummation{add(t, s.sources), add(t, s.slots), add(t, s.terms), uint32(len(s.sources)), total}
	}
	x.dispatchHops, x.combineHops = addHops(x.dispatch), addHops(x.combine)
	x.hostSumArg, x.totalArg = addSum(x.hostSum, false), addSum(x.total, true)
	x.args.tables.routes = t.reserve(ranks * int(x.headBytes))
	x.args.tables.indexes = t.reserve(4 * ranks * int(x.maxTokens*x.topK))
	x.args.tables.bases = t.reserve(4 * ranks * int(x.localExperts))
	return t
}

func (x *gpuExecutor) launch(k kernel) error {
	a, c := &x.args, &x.call
	a.in, a.experts, a.weights, a.sendCounts = c.in.Values.Ptr(), c.in.Experts.Ptr(), c.in.Weights.Ptr(), c.sendCounts.Ptr()
	a.out, a.scales, a.counts = c.out.Values.Ptr(), c.out.Scales.Ptr(), c.out.Counts.Ptr()
	a.kind, a.inRows, a.outRows = c.kind, uint32(c.inRows), uint32(c.outRows)
	k.launch.Stream = c.stream
	return x.comm.Launch(k.Kernel, k.launch, gpu.Arg(a))
}

func (x *gpuExecutor) stage() error { return x.launch(x.stager) }

func (x *gpuExecutor) hop(_ context.Context, i int, steps uint32) error {
	call := x.compared()
	x.args.call, x.args.hop, x.args.steps = call.Fingerprint(), x.dispatchHops[i], steps
	if x.call.kind == kindCombine {
		x.args.hop = x.combineHops[i]
	}
	return x.launch(x.hopper)
}

func (x *gpuExecutor) deliver() error {
	if err := x.launch(x.router); err != nil {
		return err
	}
	return x.launch(x.gatherer)
}

func (x *gpuExecutor) weigh() error { return x.launch(x.weigher) }

func (x *gpuExecutor) sum(total bool) error {
	x.args.sum = x.hostSumArg
	if total {
		x.args.sum = x.totalArg
	}
	return x.launch(x.adder)
}
