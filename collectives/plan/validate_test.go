package plan_test

import (
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

func requireInvalid(t *testing.T, p *plan.Plan, want string) {
	t.Helper()
	err := p.Validate()
	require.ErrorContains(t, err, want)
	require.ErrorIs(t, err, plan.ErrInvalid)
	require.Equal(t, &plan.Report{Status: plan.Unsupported, Reason: err.Error()}, plan.Check(p, plan.Options{}))
	require.EqualError(t, plan.Draw(io.Discard, p, nil), err.Error())
}

func TestValidateRefusesBadPlans(t *testing.T) {
	requireInvalid(t, nil, "there is no plan")
	for want, change := range map[string]func(p *plan.Plan){
		`unknown collective "scan"`:           func(p *plan.Plan) { p.Collective = "scan" },
		"the number of ranks is 0":            func(p *plan.Plan) { p.Ranks = nil },
		"the number of ranks is 65537":        func(p *plan.Plan) { p.Ranks = make([]plan.Rank, plan.MaxRanks+1) },
		"the root is 2":                       func(p *plan.Plan) { p.Root = 2 },
		"the number of inputs is -1":          func(p *plan.Plan) { p.Inputs = -1 },
		"the number of outputs is -1":         func(p *plan.Plan) { p.Outputs = -1 },
		"the number of chunks is -1":          func(p *plan.Plan) { p.Chunks = -1 },
		"the number of channels is 4097":      func(p *plan.Plan) { p.Channels = plan.MaxChannels + 1 },
		"a buffer has 2 shards of 1048576":    func(p *plan.Plan) { p.Chunks = plan.MaxChunks },
		"rank 1: the scratch is -1":           func(p *plan.Plan) { p.Ranks[1].Scratch = -1 },
		"rank 1: the number of groups is 65":  func(p *plan.Plan) { p.Ranks[1].Groups = make([][]plan.Step, plan.MaxGroups+1) },
		"rank 1: it wants 3 chunks":           func(p *plan.Plan) { p.Ranks[1].Want = make([][]plan.Origin, 3) },
		"want 1, origin 0: the rank is 2":     func(p *plan.Plan) { p.Ranks[1].Want = [][]plan.Origin{nil, {{Rank: 2}}} },
		"want 0, origin 0: chunk -1 is not":   func(p *plan.Plan) { p.Ranks[1].Want = [][]plan.Origin{{{Chunk: -1}}} },
		"only a custom collective":            func(p *plan.Plan) { p.Collective, p.Ranks[0].Want = plan.AllReduce, [][]plan.Origin{{{}}} },
		"step 1: the lag falls from 1 to 0":   func(p *plan.Plan) { p.Ranks[0].Groups = [][]plan.Step{{{Lag: 1}, {}}} },
		"after 0: the lag falls from 1 to 0":  func(p *plan.Plan) { p.Ranks[0].Groups = [][]plan.Step{{{Lag: 1}}, {{After: []plan.Ref{{}}}}} },
		"source 0: rank 1 has no input":       func(p *plan.Plan) { p.Collective, p.Ranks[1].Groups[0] = plan.Broadcast, []plan.Step{sending(0, 0)} },
		"the number of steps is 5368704, and": func(p *plan.Plan) { shareSteps(p, make([]plan.Step, plan.MaxSteps/100)) },
		"more than 16777216 operands": func(p *plan.Plan) {
			shareSteps(p, []plan.Step{doing(actionMove(plan.Reduce, plan.Out(0), slices.Repeat([]plan.Operand{scratchChunk(0)}, plan.MaxOperands/100)...))})
		},
		"target 0: rank 1 has no output": func(p *plan.Plan) {
			p.Collective, p.Ranks[0].Groups[0] = plan.Gather, []plan.Step{doing(copyMove(everyOutput(0), plan.In(0)))}
		},
	} {
		p := serialPlan(plan.Custom, nil, nil)
		require.NoError(t, p.Validate())
		change(p)
		requireInvalid(t, p, want)
	}
}

func shareSteps(p *plan.Plan, steps []plan.Step) {
	for r := range p.Ranks {
		p.Ranks[r].Groups = slices.Repeat([][]plan.Step{steps}, plan.MaxGroups)
	}
}

func TestValidateRefusesBadSteps(t *testing.T) {
	in, out, slot, one := plan.In(0), plan.Out(0), plan.Peer(1), []int{1}
	fill, put, multicast := copyMove(slot, in), copyMove(plan.PeerOut(1, 0), in), copyMove(everyOutput(0), in)
	twoTargets := func(action plan.Action, targets ...plan.Operand) plan.Step {
		return doing(plan.Move{Action: action, Sources: []plan.Operand{in}, Targets: targets})
	}
	const toward, from = "toward rank 1, a step may", "from rank 1, a step may"
	for want, s := range map[string]plan.Step{
		"the channel is 2":                       {Channel: 2},
		"the lag is -1":                          {Lag: -1},
		"the lag is 9":                           {Lag: plan.MaxLag + 1},
		"after 0: it names the step's own group": {After: []plan.Ref{{}}},
		"after 0: the rank has no step 0 of":     {After: []plan.Ref{{Group: 1}}},
		"signal 0: a rank is not its own peer":   {Signal: []int{0}},
		"wait 0: the peer is 2":                  {Wait: []int{2}},
		"flush 0: the peer is -1":                {Flush: []int{-1}},

		"move 0: unknown action 4":                       doing(actionMove(4, out, in)),
		"move 0: it has no source":                       doing(actionMove(plan.Reduce, out)),
		"move 0: it has no target":                       twoTargets(plan.Copy),
		"move 0: a copy or a post has one source":        doing(actionMove(plan.Copy, out, in, in)),
		"move 0: the source of a post":                   doing(actionMove(plan.Post, slot, scratchChunk(0))),
		"move 0: the target of a post":                   twoTargets(plan.Post, slot, out),
		"move 1: target 0: a post takes the whole slot":  doing(actionMove(plan.Post, slot, in), fill),
		"move 0: source 0: unknown place 7":              doing(copyMove(out, plan.Operand{Place: 7})),
		"move 0: source 0: its rank (1) or chunk (-1)":   doing(copyMove(out, plan.Operand{Place: plan.Slot, Rank: 1, Chunk: -1})),
		"move 0: source 0: a multicast store cannot":     doing(copyMove(out, everyOutput(0))),
		"move 0: source 0: a rank is not its own peer":   doing(copyMove(out, plan.PeerIn(0, 0))),
		"move 0: source 1: chunk 2 is not among the 2":   doing(actionMove(plan.Reduce, out, in, plan.PeerOut(1, 2))),
		"move 0: target 0: chunk 2 is not among the 2":   doing(copyMove(scratchChunk(2), in)),
		"move 0: target 0: an input cannot be written":   doing(copyMove(in, out)),
		"move 0: target 1: an input cannot be written":   twoTargets(plan.Copy, out, plan.PeerIn(1, 0)),
		"move 0: target 0: only a copy":                  doing(copyMove(plan.PeerOut(1, 0), scratchChunk(0))),
		"move 0: target 1: only a copy":                  twoTargets(plan.Reduce, out, plan.PeerOut(1, 0)),
		"move 0: target 1: a multicast store must be":    twoTargets(plan.Copy, out, everyOutput(0)),
		"move 0: target 65535: a slot shared with rank":  twoTargets(plan.Copy, slices.Repeat([]plan.Operand{slot}, plan.MaxParts+1)...),
		"it has two multicast stores":                    doing(multicast, multicast),
		"beside a multicast store, it may only signal t": {Moves: []plan.Move{multicast}, Flush: one},

		"move 1: target 0: " + toward: doing(put, put),
		"move 2: target 0: " + toward: doing(fill, fill, put),
		"signal 0: " + toward:         {Moves: []plan.Move{fill}, Signal: one},
		"signal 1: " + toward:         {Signal: []int{1, 1}},
		"flush 0: " + toward:          {Signal: one, Flush: one},
		"wait 0: " + from:             {Moves: []plan.Move{copyMove(out, slot)}, Wait: one},
		"wait 1: " + from:             {Wait: []int{1, 1}},
	} {
		requireInvalid(t, serialPlan(plan.Custom, []plan.Step{{}, s}, nil), "rank 0, group 0, step 1: "+want)
	}
}

func TestValidateFindsGroupsThatWaitForEachOther(t *testing.T) {
	p := serialPlan(plan.Custom, nil, nil)
	p.Ranks[1].Groups = [][]plan.Step{{{After: []plan.Ref{{Group: 1}}}, {}, {}}, {{After: []plan.Ref{{Step: 2}}}}}
	const want = "cycle: (rank 1, group 0, step 0) waits for (rank 1, group 1, step 0), " +
		"which waits for (rank 1, group 0, step 2), which comes after (rank 1, group 0, step 0)"
	require.EqualError(t, p.Validate(), want)
	r := plan.Check(p, plan.Options{})
	require.EqualError(t, r.Err(), want)
	assert.Equal(t, []plan.Edge{plan.AfterEdge, plan.AfterEdge, plan.OrderEdge, plan.OrderEdge}, r.Edges)
}

// numbersOf points to all the integers of a plan.
func numbersOf(p *plan.Plan) []*int {
	numbers := []*int{&p.Root, &p.Inputs, &p.Outputs, &p.Chunks, &p.Channels, &p.Ranks[0].Scratch}
	for _, l := range allSteps(p) {
		s := stepAt(p, l)
		numbers = append(numbers, &s.Channel, &s.Lag)
		for _, peers := range [][]int{s.Signal, s.Wait, s.Flush} {
			for i := range peers {
				numbers = append(numbers, &peers[i])
			}
		}
		for i := range s.After {
			numbers = append(numbers, &s.After[i].Group, &s.After[i].Step)
		}
		for _, m := range s.Moves {
			for _, operands := range [][]plan.Operand{m.Sources, m.Targets} {
				for i := range operands {
					numbers = append(numbers, &operands[i].Rank, &operands[i].Chunk)
				}
			}
		}
	}
	return numbers
}

func TestCheckSurvivesAnyNumber(t *testing.T) {
	odd := []int{math.MinInt, -1, 0, 1, 2, 3, 5, plan.MaxScratch, math.MaxInt32, math.MaxInt}
	names, refused := plan.Builtins(), 0
	const plans = 4000
	for seed := range uint64(plans) {
		random := rand.New(rand.NewPCG(seed, 1))
		p := randomPlan(random)
		if seed%2 == 0 {
			var err error
			p, err = plan.Builtin(names[random.IntN(len(names))], spreadJob(4))
			require.NoError(t, err)
		}
		numbers := numbersOf(p)
		*numbers[random.IntN(len(numbers))] = odd[random.IntN(len(odd))]
		r := plan.Check(p, plan.Options{Depth: odd[2+random.IntN(len(odd)-2)]})
		if p.Validate() != nil {
			require.Error(t, r.Err(), "seed %d", seed)
			refused++
		} else {
			require.NoError(t, plan.Draw(io.Discard, p, r), "seed %d", seed)
		}
	}
	assert.InDelta(t, plans/2, refused, plans/4)
}
