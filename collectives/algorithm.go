package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
)

// An Algorithm is a way to run a collective. Direct, OneShot, TwoShot and ZeroCopy
// reduce in rank order and round once, so their results are the same bits at every
// size, on every transport, and on CPU and GPU. The others round at each hop.
type Algorithm uint8

const (
	// Auto chooses by size, ranks and topology. Up to 32 ranks it reduces in rank order.
	Auto Algorithm = iota
	// Direct has every rank exchange with every other that it needs to.
	Direct
	// Ring has each rank exchange with two neighbours.
	Ring
	// PAT exchanges with the ranks at distances 1, 2, 4 and so on, in as many steps.
	PAT
	// Hierarchical runs a ring between hosts while the ranks of each exchange
	// directly. Every host must have as many ranks.
	Hierarchical
	// OneShot is an allreduce in which every rank reduces all of every rank's input.
	OneShot
	// TwoShot is an allreduce made of a direct reduce-scatter and allgather.
	TwoShot
	// Tree broadcasts or reduces along a binomial tree.
	Tree
	// ZeroCopy reads and writes registered buffers where they are, for up to 32 ranks.
	ZeroCopy
	// NVLS is an allgather into registered buffers by multicast stores, for up to 32
	// ranks. Without multicast, each becomes a store to every rank.
	NVLS
)

var algorithmNames = []string{
	Auto: "auto", Direct: "direct", Ring: "ring", PAT: "pat", Hierarchical: "hierarchical",
	OneShot: "one_shot", TwoShot: "two_shot", Tree: "tree", ZeroCopy: "zero_copy", NVLS: "nvls",
}

func (a Algorithm) String() string { return nameOf(algorithmNames, a, "Algorithm") }

// ParseAlgorithm returns the algorithm that String calls name.
func ParseAlgorithm(name string) (Algorithm, error) {
	return parse[Algorithm](algorithmNames, name, "algorithm")
}

func (a Algorithm) keepsRankOrder() bool {
	return a == Direct || a == OneShot || a == TwoShot || a == ZeroCopy
}

var algorithms = map[plan.Collective][]Algorithm{
	plan.ReduceScatter: {Direct, Ring, PAT, Hierarchical, ZeroCopy},
	plan.AllGather:     {Direct, Ring, PAT, Hierarchical, ZeroCopy, NVLS},
	plan.AllReduce:     {OneShot, TwoShot, Ring, PAT, Hierarchical, ZeroCopy},
	plan.Broadcast:     {Direct, Ring, Tree},
	plan.ReduceToRoot:  {Direct, Ring, Tree},
	plan.Gather:        {Direct},
	plan.Scatter:       {Direct},
	plan.AllToAll:      {Direct},
	plan.Barrier:       {Direct, PAT},
}

var unevenAlgorithms = []Algorithm{Direct, Ring}

// Algorithms lists those that a collective has. Uneven shards have Direct and Ring.
func Algorithms(c plan.Collective) []Algorithm { return slices.Clone(algorithms[c]) }
