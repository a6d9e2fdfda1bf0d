package collectives_test

import (
	"fmt"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var builtins = []plan.Collective{
	plan.ReduceScatter, plan.AllGather, plan.AllReduce, plan.Broadcast, plan.ReduceToRoot,
	plan.Gather, plan.Scatter, plan.AllToAll, plan.Barrier,
}

// A method is one way to run one collective.
type method struct {
	collective plan.Collective
	algorithm  collectives.Algorithm
	uneven     bool
}

func (m method) String() string {
	if m.uneven {
		return fmt.Sprint(m.collective, "_v-", m.algorithm)
	}
	return fmt.Sprint(m.collective, "-", m.algorithm)
}

func (m method) registered() bool { return m.algorithm.NeedsRegistered() }

// methods lists them all, or those with some algorithms.
func methods(only ...collectives.Algorithm) (all []method) {
	for _, c := range builtins {
		for _, a := range append(collectives.Algorithms(c), collectives.Auto) {
			all = append(all, method{c, a, false})
		}
	}
	for _, c := range []plan.Collective{plan.ReduceScatter, plan.AllGather} {
		all = append(all, method{c, collectives.Direct, true}, method{c, collectives.Ring, true}, method{c, collectives.TwoLevel, true}, method{c, collectives.Auto, true})
	}
	all = append(all, method{plan.ReduceScatter, collectives.Chain, true})
	return slices.DeleteFunc(all, func(m method) bool { return only != nil && !slices.Contains(only, m.algorithm) })
}

// A dealer spreads types, operators, roots and placements over trials. Any five in a
// row have every operator, and any four every placement.
type dealer struct {
	ranks, dealt int
}

// deal returns the next trial. count is given the size of an element.
func (d *dealer) deal(m method, count func(width int) int) ranktest.Trial {
	d.dealt++
	n, types := d.dealt, oracle.Types
	if d.ranks > 32 {
		types = types[:6] // Integers add up alike in any order, however many there are.
	}
	trial := ranktest.Trial{
		Collective: m.collective, Algorithm: m.algorithm, Type: types[(n+n/10)%len(types)],
		InPlace: n&1 != 0, Unaligned: n&2 != 0, Registered: m.registered() || n%3 == 0 && d.ranks <= 32,
	}
	trial.Count = count(trial.Type.Size())
	switch m.collective {
	case plan.ReduceScatter, plan.AllReduce, plan.ReduceToRoot:
		trial.Op = oracle.Ops[n%len(oracle.Ops)]
	}
	switch m.collective {
	case plan.Broadcast, plan.ReduceToRoot, plan.Gather, plan.Scatter:
		trial.Root = (n + n/4) % d.ranks
	}
	if m.uneven {
		most := trial.Count
		shares := [][]int{{most, 0, 1}, {most, most / 2, most / 3, most * 2 / 3}, {most, 0, 0, 0, 0, 0, 0, 0}}[n%3]
		for rank := range d.ranks {
			trial.Counts = append(trial.Counts, shares[(rank+n/3)%d.ranks%len(shares)])
		}
	}
	return trial
}

func bytesOf(n int) func(width int) int { return func(width int) int { return n / width } }

// beyondRings counts an odd number of elements that send about n bytes to a peer.
func (d *dealer) beyondRings(m method, n int) func(width int) int {
	if m.collective == plan.AllReduce && m.algorithm != collectives.OneShot && m.algorithm != collectives.Auto {
		n *= d.ranks // Each rank has a part to reduce.
	}
	return func(width int) int { return (n/width - 1) | 1 }
}

// sweep runs a subtest of trials for each method, on one job for as long as it lasts.
func sweep(t *testing.T, spec ranktest.Job, shardBytes int, all []method, trials func(method, *dealer) []ranktest.Trial) {
	working := restarts(t, spec, shardBytes)
	for _, m := range all {
		j := working()
		if !j.serves(m) {
			continue
		}
		t.Run(m.String(), func(t *testing.T) {
			refuseIfHung(t, spec.Path)
			// A subtest is dealt the same trials whichever others run.
			d := dealer{ranks: spec.Ranks, dealt: int(crc32.ChecksumIEEE([]byte(t.Name())) >> 8)}
			for _, trial := range trials(m, &d) {
				if !j.run(t, trial) {
					return
				}
			}
		})
	}
}

// serves reports whether the job's layout allows a method.
func (j *job) serves(m method) bool {
	switch comm := j.ranks[0].Comm; m.algorithm {
	case collectives.Hierarchical:
		return evenHosts(comm.Topology())
	case collectives.RegisteredTwoLevel:
		return private.Of(comm).Network().HostsMapped
	case collectives.Leader:
		sharded := m.collective == plan.ReduceScatter || m.collective == plan.AllGather
		return !sharded || comm.Geometry().SlotBytes() >= 16*comm.Size()
	}
	return true
}

func evenHosts(topology ibchan.Topology) bool {
	ranks := make([]int, slices.Max(topology.Hosts)+1)
	for _, host := range topology.Hosts {
		ranks[host]++
	}
	return slices.Min(ranks) == slices.Max(ranks)
}
