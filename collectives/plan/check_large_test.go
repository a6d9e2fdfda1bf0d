//go:build !race

// The checker has one goroutine, so the race detector would only slow these down.

package plan_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

func TestCheckProvesLargeBuiltins(t *testing.T) { proveBuiltins(t, 256) }

func BenchmarkCheckBuiltins(b *testing.B) {
	for _, name := range plan.Builtins() {
		b.Run(name, func(b *testing.B) {
			p, err := plan.Builtin(name, spreadJob(256))
			require.NoError(b, err)
			for b.Loop() {
				require.NoError(b, plan.Check(p, plan.Options{}).Err())
			}
		})
	}
}

// millionSteps has 1,000 ranks each send a slot to 500 others, or 500 to one other.
func millionSteps(manyPeers bool) *plan.Plan {
	const ranks, sends = 1000, 500
	p := &plan.Plan{Collective: plan.Custom, Inputs: 1, Outputs: 1, Ranks: make([]plan.Rank, ranks)}
	fills, reads := make([]plan.Step, ranks), make([]plan.Step, ranks)
	for peer := range ranks {
		fills[peer], reads[peer] = sending(peer, 0), receiving(peer, 0)
	}
	for r := range ranks {
		steps := make([]plan.Step, 0, 2*sends)
		for i := range sends {
			if !manyPeers {
				i = 0
			}
			steps = append(steps, fills[(r+i+1)%ranks], reads[(r+ranks-i-1)%ranks])
		}
		p.Ranks[r].Groups = [][]plan.Step{steps}
	}
	return p
}

func TestCheckAMillionSteps(t *testing.T) {
	p, quick := millionSteps(false), plan.Options{DeadlockOnly: true}
	require.NoError(t, plan.Check(p, quick).Err())

	// Now every rank reads its last slot before it sends it.
	for _, rank := range p.Ranks {
		slices.Reverse(rank.Groups[0][998:])
	}
	r := plan.Check(p, quick)
	require.Equal(t, plan.Cycle, r.Status)
	assert.Len(t, r.Edges, 2000)
	require.ErrorContains(t, r.Err(), "and so on, in a circle of 2000 steps")

	p.Ranks[999].Groups[0][999] = plan.Step{}
	assert.Equal(t, &plan.Unmatched{
		Sender: 999, Kind: plan.SlotEdge, Sent: 499, Received: 500, Token: 499, Locations: []plan.Location{{Step: 998}},
	}, plan.Check(p, quick).Unmatched)
}

func BenchmarkCheckAMillionSteps(b *testing.B) {
	for _, manyPeers := range []bool{false, true} {
		for _, deadlockOnly := range []bool{true, false} {
			b.Run(fmt.Sprintf("manyPeers=%t/deadlockOnly=%t", manyPeers, deadlockOnly), func(b *testing.B) {
				p := millionSteps(manyPeers)
				b.ReportAllocs()
				for b.Loop() {
					require.NoError(b, plan.Check(p, plan.Options{DeadlockOnly: deadlockOnly}).Err())
				}
			})
		}
	}
}
