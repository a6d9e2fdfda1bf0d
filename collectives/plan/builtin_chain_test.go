package plan_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

// A chain is right if each reduction adds the next ranks, in order, to all those before them. The proof has shown
// that every input is added once, and Plan.Weights counts those in a partial result from the data alone.
func requireRankOrder(t *testing.T, p *plan.Plan, job plan.Job) {
	for rank, r := range p.Ranks {
		weights := p.Weights(rank)
		for g, steps := range r.Groups {
			for i, s := range steps {
				for n, m := range s.Moves {
					next := 1
					if w := weights[plan.MoveRef{Ref: plan.Ref{Group: g, Step: i}, Move: n}]; w != nil {
						next = w[0]
					}
					for _, o := range m.Sources[1:] {
						require.True(t, o.Place == plan.Input && next == rank || o.Place == plan.Slot && o.Rank == next, "rank %d: %+v", rank, m)
						next++
					}
					require.True(t, m.Action != plan.Reduce || next == job.Ranks, "rank %d: %+v", rank, m)
					require.True(t, m.Action != plan.Accumulate || p.Wide)
				}
			}
		}
	}
}

func TestChainsAddInRankOrder(t *testing.T) { eachTwoLevel(t, "/chain", requireRankOrder) }

func hostsOf(sizes ...int) (job plan.Job) {
	for host, n := range sizes {
		job.Ranks, job.Hosts = job.Ranks+n, append(job.Hosts, slices.Repeat([]int{host}, n)...)
	}
	job.Root = job.Ranks / 3
	return job
}

func TestChainsOfLargeJobs(t *testing.T) {
	for _, job := range []plan.Job{hostsOf(65), hostsOf(2, 33), hostsOf(slices.Repeat([]int{2}, 33)...), hostsOf(slices.Repeat([]int{1}, 70)...), dealt(70, 35)} {
		for _, name := range slices.DeleteFunc(plan.Builtins(), func(name string) bool { return !isChain(name) }) {
			t.Run(fmt.Sprint(name, "/", job.Ranks), func(t *testing.T) {
				p, err := plan.Builtin(name, job)
				require.NoError(t, err)
				require.NoError(t, plan.Check(p, plan.Options{}).Err())
				requirePartsAgree(t, p, job)
				for rank, r := range p.Ranks {
					far := slices.DeleteFunc(namedPeers(r), func(peer int) bool { return job.Hosts[peer] == job.Hosts[rank] })
					require.LessOrEqual(t, len(far), 31, "rank %d", rank)
					for _, s := range stepsOf(r) {
						for _, m := range s.Moves {
							require.LessOrEqual(t, len(m.Sources), 32)
						}
					}
				}
				if name == "reduce/chain" && job.Ranks < 66 { // Finding each rank's weights takes long.
					requireRankOrder(t, p, job)
				}
			})
		}
	}
}

func TestWidePartialResultsGoOnlyToReductions(t *testing.T) {
	build := func(steps func(g *plan.GroupBuilder, held, other plan.Operand)) error {
		b := plan.NewBuilder(plan.Plan{Name: "wide", Collective: plan.ReduceToRoot, Wide: true}, 2)
		b.Group(1).Step().Send(0, plan.In(0))
		steps(b.Group(0), b.Scratch(0), b.Scratch(0))
		p, err := b.Build()
		if err != nil {
			return err
		}
		return plan.Check(p, plan.Options{}).Err()
	}
	require.NoError(t, build(func(g *plan.GroupBuilder, held, _ plan.Operand) {
		g.Step().Accumulate(held, plan.In(0), plan.Peer(1))
		g.Step().Reduce(plan.Out(0), held)
	}))
	require.ErrorContains(t, build(func(g *plan.GroupBuilder, held, other plan.Operand) {
		g.Step().Accumulate(held, plan.In(0), plan.Peer(1))
		g.Step().Copy(other, held)
		g.Step().Reduce(plan.Out(0), other)
	}), "(rank 0, group 0, step 1) copies a wide partial result")
	require.ErrorContains(t, build(func(g *plan.GroupBuilder, _, _ plan.Operand) {
		g.Step().Accumulate(plan.Out(0), plan.In(0), plan.Peer(1))
		g.Step().Reduce(plan.Out(0), plan.Out(0))
	}), "a wide partial result does not fit the output")
	require.ErrorContains(t, build(func(g *plan.GroupBuilder, held, _ plan.Operand) {
		g.Step().Accumulate(held, plan.In(0))
		g.Step().Reduce(plan.Out(0), held, plan.Peer(1))
	}), "a wide partial result needs two sources or more")
}
