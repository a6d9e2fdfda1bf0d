package plan_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

// spreadJob has several hosts if the ranks can be shared out evenly.
func spreadJob(ranks int) plan.Job {
	for _, hosts := range []int{8, 3, 2} {
		if ranks%hosts == 0 && ranks > hosts {
			return dealt(ranks, hosts)
		}
	}
	return dealt(ranks, 1)
}

func proveBuiltins(t *testing.T, sizes ...int) {
	for _, name := range plan.Builtins() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for _, ranks := range sizes {
				p, err := plan.Builtin(name, spreadJob(ranks))
				require.NoError(t, err)
				require.NoError(t, plan.Check(p, plan.Options{}).Err(), "%d ranks", ranks)
			}
		})
	}
}

func TestCheckProvesBuiltins(t *testing.T) {
	proveBuiltins(t, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 64)
}

// renumber changes the Afters of a rank that name steps of l's group, and drops those
// that become negative.
func renumber(p *plan.Plan, l plan.Location, to func(step int) int) {
	for _, steps := range p.Ranks[l.Rank].Groups {
		for i := range steps {
			var after []plan.Ref
			for _, ref := range steps[i].After {
				if ref.Group == l.Group {
					ref.Step = to(ref.Step)
				}
				if ref.Step >= 0 {
					after = append(after, ref)
				}
			}
			steps[i].After = after
		}
	}
}

func swapWithPrevious(p *plan.Plan, l plan.Location) bool {
	groups := p.Ranks[l.Rank].Groups
	if l.Step == 0 || l.Group >= len(groups) || l.Step >= len(groups[l.Group]) {
		return false
	}
	slices.Reverse(groups[l.Group][l.Step-1 : l.Step+1])
	return true
}

// mutations change a plan at a step, and report whether they could.
var mutations = map[string]func(p *plan.Plan, l plan.Location) bool{
	"drop": func(p *plan.Plan, l plan.Location) bool {
		steps := &p.Ranks[l.Rank].Groups[l.Group]
		*steps = slices.Delete(*steps, l.Step, l.Step+1)
		renumber(p, l, func(step int) int {
			switch {
			case step == l.Step:
				return -1
			case step > l.Step:
				return step - 1
			}
			return step
		})
		return true
	},
	"swap": swapWithPrevious,
	"swap on all ranks": func(p *plan.Plan, l plan.Location) bool {
		swapped := false
		for rank := range p.Ranks {
			swapped = l.Rank == 0 && swapWithPrevious(p, plan.Location{Rank: rank, Group: l.Group, Step: l.Step}) || swapped
		}
		return swapped
	},
	"drop the Afters of": func(p *plan.Plan, l plan.Location) bool {
		s := stepAt(p, l)
		had := len(s.After) > 0
		s.After = nil
		return had
	},
	"drop the last source of": func(p *plan.Plan, l plan.Location) bool {
		for i, m := range stepAt(p, l).Moves {
			if len(m.Sources) > 1 {
				stepAt(p, l).Moves[i].Sources = m.Sources[:len(m.Sources)-1]
				return true
			}
		}
		return false
	},
}

func TestCheckCatchesMutantsOfBuiltins(t *testing.T) {
	random, verdicts := rand.New(rand.NewPCG(1, 0)), make(map[string]int)
	for _, name := range plan.Builtins() {
		for _, ranks := range []int{1, 2, 3, 4} {
			build := func() *plan.Plan {
				p, err := plan.Builtin(name, spreadJob(ranks))
				require.NoError(t, err)
				return p
			}
			original := build()
			require.NoError(t, agree(t, original, 2, random, name).Err())
			require.Equal(t, build(), original, "Check changed the plan")
			for _, l := range allSteps(original) {
				for _, mutation := range slices.Sorted(maps.Keys(mutations)) {
					p, label := build(), fmt.Sprintf("%s, %d ranks: %s (%v)", name, ranks, mutation, l)
					switch {
					case !mutations[mutation](p, l):
					case p.Validate() != nil:
						require.Error(t, plan.Check(p, plan.Options{}).Err(), label)
						verdicts["invalid"]++
					default:
						verdicts[verdictOf(agree(t, p, 2, random, label))]++
					}
				}
			}
		}
	}
	t.Log(verdicts)
	for _, verdict := range []string{proved, racy, wrong, string(plan.Mismatch), string(plan.Cycle)} {
		assert.Positive(t, verdicts[verdict], verdict)
	}
}
