package collectives

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
)

// table says what can run each built-in collective. A row's steps are in the plan that package
// plan calls collective/algorithm.
var table = []entry{
	{collective: plan.ReduceScatter, reduces: true, rows: []row{
		{ZeroCopy, query.shardsRegistered, (*model).direct, []*kernel{&zeroCopyKernel}},
		{Direct, always, (*model).direct, []*kernel{&llKernel, &directKernel, &hostLLKernel}},
		{RegisteredTwoLevel, nil, (*model).twoLevel, nil},
		{TwoLevel, nil, (*model).twoLevel, nil},
		{Ring, nil, (*model).ring, nil},
		{Hierarchical, nil, (*model).hierarchical, nil},
		{PAT, nil, (*model).pat, nil},
		{Leader, nil, (*model).leaderShards, nil},
		{Bruck, nil, (*model).bruck, nil},
		{Chain, nil, (*model).chainReduceScatter, nil},
	}},
	{collective: plan.AllGather, rows: []row{
		{NVLS, query.shardsMulticast, nil, nil},
		{ZeroCopy, query.shardsRegistered, (*model).direct, []*kernel{&zeroCopyKernel}},
		{Direct, always, (*model).direct, []*kernel{&llKernel, &directKernel, &hostLLKernel}},
		{RegisteredTwoLevel, nil, (*model).twoLevel, nil},
		{TwoLevel, nil, (*model).twoLevel, nil},
		{Ring, nil, (*model).ring, nil},
		{Hierarchical, nil, (*model).hierarchical, nil},
		{PAT, nil, (*model).pat, nil},
		{Leader, nil, (*model).leaderShards, nil},
	}},
	{collective: plan.AllReduce, reduces: true, rows: []row{
		{ZeroCopy, query.buffersRegistered, nil, []*kernel{&zeroCopyKernel}},
		{OneShot, query.oneShotWins, (*model).direct, []*kernel{&llKernel, &hostLLKernel}},
		{TwoShot, always, twice((*model).direct), []*kernel{&llKernel}},
		{Leader, nil, (*model).leader, nil},
		{RegisteredTwoLevel, nil, (*model).twoLevelAllReduce, nil},
		{TwoLevel, nil, (*model).twoLevelAllReduce, nil},
		{Ring, nil, twice((*model).ring), nil},
		{Hierarchical, nil, twice((*model).hierarchical), nil},
		{PAT, nil, twice((*model).pat), nil},
		{Bruck, nil, (*model).pat, nil},
		{BruckTwoShot, nil, (*model).bruckTwoShot, nil},
		{Chain, nil, (*model).chainAllReduce, nil},
	}},
	{collective: plan.Broadcast, rows: rootedRows},
	{collective: plan.ReduceToRoot, reduces: true, rows: slices.Concat(rootedRows, []row{{Chain, nil, (*model).chainReduce, nil}})},
	{collective: plan.Gather, rows: gatherRows},
	{collective: plan.Scatter, rows: gatherRows},
	{collective: plan.AllToAll, rows: []row{
		{Direct, always, (*model).direct, []*kernel{&llKernel, &hostLLKernel}},
		{TwoLevel, nil, (*model).combined, nil},
		{Bruck, nil, (*model).bruck, nil},
	}},
	{collective: plan.Barrier, rows: []row{
		{Direct, always, (*model).direct, []*kernel{&hostLLKernel}},
		{Leader, nil, (*model).leader, nil},
		{PAT, nil, (*model).pat, nil},
	}},

	{collective: plan.ReduceScatter, uneven: true, reduces: true, rows: slices.Concat(unevenRows, []row{{Chain, nil, (*model).chainReduceScatter, nil}})},
	{collective: plan.AllGather, uneven: true, rows: unevenRows},
	// AllToAllV has no plan. It runs as a SendRecv with every rank, or through relays.
	{collective: plan.AllToAll, uneven: true, rows: []row{{Direct, always, (*model).direct, nil}, {TwoLevel, nil, (*model).forwarded, nil}}},
}

// These serve a collective and its mirror image.
var (
	rootedRows = []row{
		{Direct, query.starWins, atRoot((*model).direct), []*kernel{&llKernel, &zeroCopyKernel, &hostLLKernel}},
		{TwoShot, always, nil, []*kernel{&llKernel, &zeroCopyKernel}},
		{Leader, nil, (*model).leader, nil},
		{TwoLevel, nil, (*model).twoLevelRooted, nil},
		{Tree, nil, (*model).tree, nil},
		{Ring, nil, (*model).rootedRing, nil},
	}
	gatherRows = []row{{Direct, always, atRoot((*model).direct), []*kernel{&llKernel, &hostLLKernel}}, {Leader, nil, atRoot((*model).combined), nil}}
	unevenRows = []row{{Direct, always, (*model).direct, nil}, {TwoLevel, nil, (*model).twoLevel, nil}, {Ring, nil, (*model).ring, nil}}
)

// An entry is a collective, or its form with uneven shards.
type entry struct {
	collective      plan.Collective
	uneven, reduces bool
	rows            []row
}

// A row is one algorithm of one collective.
type row struct {
	algorithm Algorithm
	// Where all ranks map each other, Auto takes the first row for which mapped holds. Elsewhere it
	// takes the first whose traffic costs least. Either is nil if Auto never takes the row there.
	mapped  func(query) bool
	traffic estimate
	// kernels are tried in order. What none of them serves goes to the executor.
	kernels []*kernel
}

// A kernel is a way to launch an algorithm. All give the bits of the algorithm's plan.
type kernel struct {
	// protocol is zero if it depends on the plan.
	protocol channel.Protocol
	serves   func(query, Algorithm) bool
	// planned says that launch needs the call's program and its tiling.
	planned bool
	// onHost says that it is for host memory, and not for GPUs.
	onHost bool
	// launch gets a copy of the call, since a pointer would move the call to the heap.
	launch func(context.Context, *engine, call, gpu.Launch) error
}

var (
	llKernel     = kernel{protocol: channel.LL, serves: query.fitsLL}
	directKernel = kernel{
		protocol: channel.Simple, serves: query.fitsDirectKernel,
		launch: func(_ context.Context, e *engine, c call, l gpu.Launch) error {
			return e.gpu.runDirect(&c, e.directGeometry(), l)
		},
	}
	zeroCopyKernel = kernel{
		protocol: channel.ZeroCopy, serves: query.fitsZeroCopyKernel, planned: true,
		launch: func(_ context.Context, e *engine, c call, l gpu.Launch) error { return e.gpu.runZeroCopy(&c, l) },
	}
	// executor interprets any plan, on either kind of memory.
	executor = kernel{
		planned: true,
		launch: func(ctx context.Context, e *engine, c call, l gpu.Launch) error {
			if e.gpu != nil {
				return e.gpu.runPlan(&c, l)
			}
			return e.host.runPlan(ctx, &c)
		},
	}
)

// entryOf returns nil for a collective that is not built in.
func entryOf(c plan.Collective, uneven bool) *entry {
	for i := range table {
		if e := &table[i]; e.collective == c && e.uneven == uneven {
			return e
		}
	}
	return nil
}
