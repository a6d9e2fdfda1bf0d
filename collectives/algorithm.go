package collectives

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ibchan/ibchan"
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

// AlgorithmFor returns the algorithm that the group would run for a collective on
// these buffers, as rank 0 passes them with itself as the root or any rank passes
// them if there is none.
func (g Group) AlgorithmFor(collective plan.Collective, dst, src ibchan.Buffer) (Algorithm, error) {
	if g.engine == nil {
		return Auto, errNoGroup
	}
	c := call{collective: collective, dst: dst, src: src, op: Sum, root: g.comm.Rank()}
	err := c.check(g.comm)
	if algorithms[collective] == nil {
		err = fmt.Errorf("there is no built-in collective %q", collective)
	}
	if err == nil {
		err = g.choose(&c)
	}
	if err != nil {
		return Auto, g.invalid(string(collective), err)
	}
	return c.algorithm, nil
}

// smallJob is the most ranks that all exchange with each other unasked.
const smallJob = 32

type topology struct {
	ibchan.Topology
	hosts int
	// perHost is zero unless every host has as many ranks.
	perHost int
}

func topologyOf(comm *ibchan.Comm) topology {
	t := topology{Topology: comm.Topology()}
	t.hosts = slices.Max(t.Hosts) + 1
	ranks := make([]int, t.hosts)
	for _, host := range t.Hosts {
		ranks[host]++
	}
	if slices.Min(ranks) == slices.Max(ranks) {
		t.perHost = ranks[0]
	}
	return t
}

// choose sets the call's algorithm.
func (g Group) choose(c *call) error {
	if c.algorithm = g.algorithm; c.algorithm == Auto {
		c.algorithm = g.best(c)
	} else if err := c.offers(c.algorithm); err != nil {
		return err
	}
	switch a := c.algorithm; {
	case g.deterministic && c.reduces() && !a.keepsRankOrder():
		return fmt.Errorf("the %v algorithm does not reduce in rank order, and the group is deterministic", a)
	case a == Hierarchical && g.perHost == 0:
		return errors.New("the hierarchical algorithm needs as many ranks on every host")
	case (a == ZeroCopy || a == NVLS) && g.comm.Size() > smallJob:
		return fmt.Errorf("the %v algorithm serves up to %d ranks, not %d", a, smallJob, g.comm.Size())
	case g.gpu != nil && c.reduces() && a.keepsRankOrder() && g.comm.Size() > warpThreads:
		// Making the plan would tell only the ranks that reduce, and leave the others waiting.
		return fmt.Errorf("on a GPU the %v algorithm reduces up to %d ranks, not %d", a, warpThreads, g.comm.Size())
	}
	return nil
}

func (c *call) offers(a Algorithm) error {
	offered := algorithms[c.collective]
	if c.uneven {
		offered = unevenAlgorithms
	}
	switch {
	case !known(algorithmNames, a):
		return fmt.Errorf("unknown algorithm %v", a)
	case !slices.Contains(offered, a):
		return fmt.Errorf("this call has no %v algorithm; it has %s", a, strings.Trim(fmt.Sprintf("%v", offered), "[]"))
	}
	return nil
}

// Up to these sizes a call's time goes to hops and not to bytes.
const (
	oneShotBytes = 256 << 10 // that a rank receives
	shortBytes   = 1 << 20
	pairBytes    = 8 << 20 // between two GPUs
)

// best uses only what is the same on all ranks.
func (g Group) best(c *call) Algorithm {
	size := g.comm.Size()
	small := size <= smallJob
	ordered := c.reduces() && (small || g.deterministic)
	twoLevels := g.hosts > 1 && g.perHost > 1 && g.perHost < smallJob && !c.uneven
	switch c.collective {
	case plan.ReduceScatter, plan.AllGather:
		short := c.shard*size <= shortBytes
		switch dst, _ := c.dst.Window(); {
		case g.beatsZeroCopy(c, Direct):
			return Direct
		case small && !c.uneven && c.registered() && c.collective == plan.AllGather && dst.HasMulticast():
			return NVLS
		case small && !c.uneven && c.registered():
			return ZeroCopy
		case ordered || small && (short || !twoLevels):
			return Direct
		case short && !c.uneven && g.fitsPAT():
			return PAT
		case twoLevels:
			return Hierarchical
		}
		return Ring
	case plan.AllReduce:
		switch {
		case g.Mapped && c.registered() && !g.beatsZeroCopy(c, TwoShot):
			return ZeroCopy
		case ordered && g.prefersOneShot(c):
			return OneShot
		case ordered:
			return TwoShot
		case c.shard <= shortBytes && g.fitsPAT():
			return PAT
		case twoLevels:
			return Hierarchical
		}
		return Ring
	case plan.Broadcast, plan.ReduceToRoot:
		switch short := c.shard <= shortBytes; {
		case ordered || small && (short || g.hosts == 1):
			return Direct
		case short:
			return Tree
		}
		return Ring
	case plan.Barrier:
		if !small {
			return PAT
		}
	}
	return Direct
}

func (g Group) prefersOneShot(c *call) bool {
	if size := g.comm.Size(); size != 2 {
		return size <= smallJob && c.shard*(size-1) <= oneShotBytes
	}
	// A pair sends as much either way. But two shots read less, and fit rows up to twice the size.
	return !g.hasRows() || c.shard < pairBytes && g.goesExpress(c, OneShot) == g.goesExpress(c, TwoShot)
}

// fitsPAT reports whether a slot holds a word from half of all ranks.
func (g Group) fitsPAT() bool { return g.comm.Geometry().SlotBytes() >= g.comm.Size()*wordBytes }

func (c *call) registered() bool {
	dst, _ := c.dst.Window()
	src, _ := c.src.Window()
	return dst != nil && src != nil
}
