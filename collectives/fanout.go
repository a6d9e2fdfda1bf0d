package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
)

// A fanout is a step that sends several peers the same tile. If the job has fanout rings, the sender stores the tile once in its
// own, and the peers load it from there. Their slots stay empty, but are counted as usual. So a credit also frees a slot of
// the fanout ring.

// fanouts has, by the rank whose ring it is, the step in which one rank stores in a fanout ring or loads from it.
// A rank has one ring for a channel, so only its first fanout counts.
type fanouts map[int]plan.Ref

// fanoutsOf needs the steps of all ranks.
func fanoutsOf(p *plan.Plan, rank int) fanouts {
	f := make(fanouts)
	for sender := range p.Ranks {
		at, step := firstFanout(p, sender)
		if step == nil {
			continue
		}
		if sender == rank {
			f[rank] = at
			continue
		}
		// The two ends of a channel take its slots in the same order.
		sends := slotUsers(p.Ranks[sender], rank, step.Channel, targetsOf)
		receives := slotUsers(p.Ranks[rank], sender, step.Channel, sourcesOf)
		if i := slices.Index(sends, at); i >= 0 && i < len(receives) {
			f[sender] = receives[i]
		}
	}
	return f
}

// usesRing reports whether a step uses the fanout ring of a rank.
func (f fanouts) usesRing(at plan.Ref, rank int) bool {
	step, ok := f[rank]
	return ok && step == at
}

// fanoutChannel returns the channel of the step that stores in the rank's own fanout ring, or -1.
func (p *Program) fanoutChannel() int {
	fansOut := func(m move) bool { return m.targets[len(m.targets)-1].fansOut }
	for _, s := range slices.Concat(p.groups...) {
		if slices.ContainsFunc(s.moves, fansOut) {
			return s.channel
		}
	}
	return -1
}

// firstFanout returns a rank's first step that fills several slots, each with the result of the same move and nothing else.
func firstFanout(p *plan.Plan, rank int) (plan.Ref, *plan.Step) {
	for g, steps := range p.Ranks[rank].Groups {
		for i := range steps {
			var peers []int
			moves := 0
			for _, m := range steps[i].Moves {
				if more := slotPeers(m.Targets); len(more) > 0 {
					peers, moves = more, moves+1
				}
			}
			if moves == 1 && len(peers) > 1 && len(union(peers)) == len(peers) {
				return plan.Ref{Group: g, Step: i}, &steps[i]
			}
		}
	}
	return plan.Ref{}, nil
}

// slotUsers lists a rank's steps that have a peer's slot on one side of a move.
func slotUsers(r plan.Rank, peer, channel int, side func(plan.Move) []plan.Operand) (users []plan.Ref) {
	uses := func(m plan.Move) bool { return slices.Contains(slotPeers(side(m)), peer) }
	for g, steps := range r.Groups {
		for i, s := range steps {
			if s.Channel == channel && slices.ContainsFunc(s.Moves, uses) {
				users = append(users, plan.Ref{Group: g, Step: i})
			}
		}
	}
	return users
}

func sourcesOf(m plan.Move) []plan.Operand { return m.Sources }
func targetsOf(m plan.Move) []plan.Operand { return m.Targets }

func slotPeers(operands []plan.Operand) (peers []int) {
	for _, o := range operands {
		if o.Place == plan.Slot {
			peers = append(peers, o.Rank)
		}
	}
	return peers
}
