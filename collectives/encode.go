package collectives

import (
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
)

// These mirror kernels/program.cuh.
type (
	gpuOperand struct {
		chunk, rank uint32
		place       uint8
	}
	gpuEnd struct {
		peer   uint32
		extent int32
		parts  uint16
		use    use
		signal bool
	}
	gpuMove struct {
		extent                                     int32
		firstSource, sources, firstTarget, targets uint8
		action                                     uint8
	}
	gpuLane struct {
		from, to       gpuEnd
		source, target gpuOperand
		move           gpuMove
		nicSource      gpuOperand
		nicTarget, _   uint32
	}
	gpuInstruction struct {
		firstLane                   uint32
		channel                     uint16
		lanes, moves, lag           uint8
		passesOn, receives, closing bool
		after                       [maxGroups]uint32
		ago                         [maxGroups]uint8
	}
	gpuCrew struct {
		firstInstruction, instructions, closingInstructions uint32
		firstWarp, workers                                  uint16
		staging                                             uint32
	}
)

const (
	maxGroups       = 4
	multicastAction = 4
)

// code is a program as the GPU executor reads it.
type code struct {
	instructions []gpuInstruction
	lanes        []gpuLane
	crews        []gpuCrew
}

func encode(p *Program) (*code, error) {
	if len(p.groups) > maxGroups {
		return nil, fmt.Errorf("it has %d groups, and a GPU runs up to %d", len(p.groups), maxGroups)
	}
	c := new(code)
	// By group and step: the first instruction, and how many have ended when the step has.
	first, ended := make([][]int, len(p.groups)), make([][]uint32, len(p.groups))
	for g, steps := range p.groups {
		crew := gpuCrew{firstInstruction: uint32(len(c.instructions))}
		for i := range steps {
			first[g] = append(first[g], len(c.instructions))
			if err := c.addStep(&steps[i]); err != nil {
				return nil, fmt.Errorf("group %d, step %d: %w", g, i, err)
			}
			ended[g] = append(ended[g], uint32(len(c.instructions))-crew.firstInstruction)
			if !steps[i].closing {
				crew.instructions = ended[g][i]
			}
			crew.closingInstructions = ended[g][i] - crew.instructions
		}
		c.crews = append(c.crews, crew)
	}
	for g, steps := range p.groups {
		for i, conflict := range p.conflicts(steps) {
			in, after := &c.instructions[first[g][i]], steps[i].after
			if conflict >= 0 {
				after = append(slices.Clip(after), plan.Ref{Group: g, Step: conflict})
			}
			for _, ref := range after {
				if n := ended[ref.Group][ref.Step]; n > in.after[ref.Group] {
					in.after[ref.Group], in.ago[ref.Group] = n, uint8(steps[i].lag-p.groups[ref.Group][ref.Step].lag)
				}
			}
		}
	}
	return c, nil
}

// addStep adds as many instructions as the step's operands take. Each waits for
// all of the step's ends.
func (c *code) addStep(s *step) error {
	if ends := max(len(s.from), len(s.to)); ends > warpThreads {
		return fmt.Errorf("it exchanges with %d peers at once, and a GPU's step can with %d", ends, warpThreads)
	}
	for moves := s.moves; ; {
		var lanes [warpThreads]gpuLane
		in := gpuInstruction{
			firstLane: uint32(len(c.lanes)), channel: uint16(s.channel), lag: uint8(s.lag),
			receives: len(s.from) > 0, closing: s.closing,
		}
		setEnds(&lanes, s)
		sources, targets := 0, 0
		for ; len(moves) > 0 && max(sources+len(moves[0].sources), targets+len(moves[0].targets)) <= warpThreads; moves = moves[1:] {
			setMove(&lanes, int(in.moves), sources, targets, &moves[0])
			in.moves, sources, targets = in.moves+1, sources+len(moves[0].sources), targets+len(moves[0].targets)
		}
		if in.moves == 0 && len(moves) > 0 {
			return fmt.Errorf("a move has %d sources and %d targets, and a GPU's can have %d of each",
				len(moves[0].sources), len(moves[0].targets), warpThreads)
		}
		in.lanes, in.passesOn = uint8(max(len(s.from), len(s.to), sources, targets)), len(moves) == 0
		c.instructions, c.lanes = append(c.instructions, in), append(c.lanes, lanes[:in.lanes]...)
		if in.passesOn {
			return nil
		}
	}
}

func setEnds(lanes *[warpThreads]gpuLane, s *step) {
	for i, from := range s.from {
		lanes[i].from = gpuEnd{peer: uint32(from.peer), extent: int32(from.extent), signal: from.signal}
		if !from.signal {
			lanes[i].from.use = useSlot
		}
	}
	for i, to := range s.to {
		lanes[i].to = gpuEnd{uint32(to.peer), int32(to.extent), uint16(to.parts), to.use, to.signal}
		lanes[i].nicSource, lanes[i].nicTarget = encodeOperand(to.source), uint32(to.target)
	}
}

func setMove(lanes *[warpThreads]gpuLane, index, firstSource, firstTarget int, m *move) {
	encoded := gpuMove{
		extent: int32(m.extent), action: uint8(m.action) + 1,
		firstSource: uint8(firstSource), sources: uint8(len(m.sources)), firstTarget: uint8(firstTarget), targets: uint8(len(m.targets)),
	}
	if m.multicast {
		encoded.action = multicastAction
	}
	lanes[index].move = encoded
	for i, o := range m.sources {
		lanes[firstSource+i].source = encodeOperand(o)
	}
	for i, o := range m.targets {
		lanes[firstTarget+i].target = encodeOperand(o)
	}
}

func encodeOperand(o operand) gpuOperand {
	if o.Place == plan.Slot {
		o.Rank = o.end
	}
	return gpuOperand{uint32(o.Chunk), uint32(o.Rank), uint8(o.Place) + 1}
}

// conflicts returns, for each of a group's steps, the last earlier one whose work
// its own must not overtake, or -1. Workers do not otherwise wait for each other.
func (p *Program) conflicts(steps []step) []int {
	// Steps are counted from 1 here, so that a missing entry means none.
	lastWrite, lastUse := make(map[plan.Operand]int), make(map[plan.Operand]int)
	result := make([]int, len(steps))
	for i, s := range steps {
		latest := 0
		p.eachAccess(&s, func(chunk plan.Operand, writes bool) {
			if latest = max(latest, lastWrite[chunk]); writes {
				latest = max(latest, lastUse[chunk])
			}
		})
		p.eachAccess(&s, func(chunk plan.Operand, writes bool) {
			if lastUse[chunk] = i + 1; writes {
				lastWrite[chunk] = i + 1
			}
		})
		result[i] = latest - 1
	}
	return result
}

// eachAccess names chunks as they would coincide in place. All of a peer's count as
// one, since where they coincide is that peer's affair.
func (p *Program) eachAccess(s *step, f func(chunk plan.Operand, writes bool)) {
	for _, m := range s.moves {
		for i, o := range slices.Concat(m.sources, m.targets) {
			chunk := plan.Operand{Place: o.Place, Chunk: o.Chunk}
			switch {
			case o.Place == plan.Slot:
				continue
			case o.Place > plan.Slot:
				chunk = plan.Operand{Place: plan.PeerOutput, Rank: o.Rank}
			case o.Place == plan.Output && p.inPlace:
				chunk = plan.Operand{Place: plan.Input, Chunk: o.Chunk + p.shape.Shift*p.chunks}
			}
			f(chunk, i >= len(m.sources))
		}
	}
}
