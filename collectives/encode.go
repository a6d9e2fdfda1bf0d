package collectives

import (
	"errors"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
)

// code is a program as the GPU executor reads it.
type code struct {
	instructions []gpuInstruction
	lanes        []gpuLane
	groups       []gpuWarpGroup
}

// A laneMap gives each of a group's ends a lane, by direction. It is nil if there are
// too many ends, and each step then has a map of its own.
type laneMap map[endKey]int

type endKey struct {
	peer, channel int
	receives      bool
}

func assignLanes(steps []step) laneMap {
	endLanes, taken := make(laneMap), make(map[bool]int)
	add := func(key endKey) {
		if _, ok := endLanes[key]; !ok {
			endLanes[key] = taken[key.receives]
			taken[key.receives]++
		}
	}
	for _, s := range steps {
		for _, from := range s.from {
			add(endKey{from.peer, s.channel, true})
		}
		for _, to := range s.to {
			add(endKey{to.peer, s.channel, false})
		}
	}
	if max(taken[true], taken[false]) > warpThreads {
		return nil
	}
	return endLanes
}

func encode(p *Program) (*code, error) {
	if len(p.groups) > maxGroups {
		return nil, fmt.Errorf("it has %d groups, and a GPU runs up to %d", len(p.groups), maxGroups)
	}
	if err := checkGets(p.groups); err != nil {
		return nil, err
	}
	c := new(code)
	// For each group and step, these have the step's first instruction, and how many of the
	// group's instructions have ended when the step has.
	first, ended := make([][]int, len(p.groups)), make([][]uint32, len(p.groups))
	for g, steps := range p.groups {
		endLanes := assignLanes(steps)
		group := gpuWarpGroup{firstInstruction: uint32(len(c.instructions)), keepsEnds: endLanes != nil, direction: p.directionOf(endLanes), watched: p.scratchChunks > 0}
		for i := range steps {
			first[g] = append(first[g], len(c.instructions))
			if err := c.addStep(&steps[i], endLanes, group.firstInstruction); err != nil {
				return nil, fmt.Errorf("group %d, step %d: %w", g, i, err)
			}
			if slices.ContainsFunc(steps[i].from, func(from fromPeer) bool { return !p.maps(from.peer) }) {
				c.instructions[first[g][i]].flags |= flagReceivesByNIC
			}
			ended[g] = append(ended[g], uint32(len(c.instructions))-group.firstInstruction)
			if !steps[i].closing {
				group.instructions = ended[g][i]
			}
			group.closingInstructions = ended[g][i] - group.instructions
		}
		group.opening = measureRuns(c.instructions[group.firstInstruction:])
		c.groups = append(c.groups, group)
	}
	for g, steps := range p.groups {
		for i, conflict := range p.conflicts(steps) {
			in, after := &c.instructions[first[g][i]], steps[i].after
			if conflict >= 0 {
				after = append(slices.Clip(after), plan.Ref{Group: g, Step: conflict})
			}
			for _, ref := range after {
				in.flags, c.groups[ref.Group].watched = in.flags|flagFollows, true
				if n := ended[ref.Group][ref.Step]; n > in.after[ref.Group] {
					in.after[ref.Group], in.ago[ref.Group] = n, uint8(steps[i].lag-p.groups[ref.Group][ref.Step].lag)
				}
			}
		}
	}
	return c, nil
}

// measureRuns notes in each of a group's instructions how many, from it on, fit
// the instruction cache. It returns the first such run.
func measureRuns(instructions []gpuInstruction) gpuRun {
	for i := range instructions {
		first := &instructions[i]
		for _, in := range instructions[i:min(i+cachedInstructions, len(instructions))] {
			if int(first.runLanes)+int(in.lanes) > cachedLanes {
				break
			}
			first.runInstructions, first.runLanes = first.runInstructions+1, first.runLanes+in.lanes
		}
	}
	if len(instructions) == 0 {
		return gpuRun{}
	}
	return gpuRun{0, instructions[0].firstLane, instructions[0].runInstructions, instructions[0].runLanes}
}

// addStep adds as many instructions as the step's operands take.
func (c *code) addStep(s *step, endLanes laneMap, firstOfGroup uint32) error {
	if endLanes == nil {
		endLanes = assignLanes([]step{*s})
		if endLanes == nil {
			return fmt.Errorf("it exchanges with %d peers at once, and a GPU's step can with %d", max(len(s.from), len(s.to)), warpThreads)
		}
	}
	if len(s.gets) == 0 {
		return c.addMoves(s, flagWaits, flagPassesOn, endLanes, firstOfGroup)
	}
	// The gets come after all that the step waits for, and before all that it passes on.
	waits := *s
	waits.moves = nil
	err := c.addMoves(&waits, flagWaits, 0, endLanes, firstOfGroup)
	for _, part := range s.getSteps() {
		err = errors.Join(err, c.addMoves(&part, flagWaits, flagPassesOn, endLanes, firstOfGroup))
	}
	return errors.Join(err, c.addMoves(s, 0, flagPassesOn, endLanes, firstOfGroup))
}

// addMoves adds one instruction or more. The first gets flags, and the last lastFlags.
func (c *code) addMoves(s *step, flags, lastFlags gpuFlag, endLanes laneMap, firstOfGroup uint32) error {
	if len(s.from) > 0 {
		flags |= flagReceives
	}
	if s.closing {
		flags |= flagClosing
	}
	for moves := s.moves; ; flags &^= flagWaits | flagCopies {
		b := batch{step: s, endLanes: endLanes}
		b.addEnds()
		for len(moves) > 0 && b.add(&moves[0]) {
			moves = moves[1:]
		}
		if b.moves == 0 && len(moves) > 0 {
			return fmt.Errorf("a move has %d sources and %d targets, and a GPU's can have %d of each",
				len(moves[0].sources), len(moves[0].targets), warpThreads)
		}
		if len(moves) == 0 {
			flags |= lastFlags
		}
		if b.copies {
			flags |= flagCopies
		}
		lanes := b.finish()
		c.instructions = append(c.instructions, gpuInstruction{
			firstLane: uint32(len(c.lanes)), index: uint32(len(c.instructions)) - firstOfGroup, channel: uint16(s.channel),
			lanes: uint8(len(lanes)), moves: uint8(b.moves), lag: uint8(s.lag), flags: flags,
		})
		c.lanes = append(c.lanes, lanes...)
		if len(moves) == 0 {
			return nil
		}
	}
}

// A batch is the lanes of one instruction, while they are being filled.
type batch struct {
	step     *step
	endLanes laneMap
	lanes    [warpThreads]gpuLane
	// These count the lanes in use in each list.
	ends, moves, sources, targets int
	// An instruction has only copies, or only reductions.
	copies bool
}

func (b *batch) laneOf(peer int, receives bool) int {
	return b.endLanes[endKey{peer, b.step.channel, receives}]
}

func (b *batch) addEnds() {
	for _, from := range b.step.from {
		i := b.laneOf(from.peer, true)
		b.lanes[i].from, b.ends = gpuEnd{peer: uint16(from.peer), extent: int32(from.extent), usage: gpuUsage{signal: from.signal}}, max(b.ends, i+1)
		if !from.signal {
			b.lanes[i].from.usage.use = useSlot
		}
	}
	for _, to := range b.step.to {
		i := b.laneOf(to.peer, false)
		b.lanes[i].to, b.ends = gpuEnd{uint16(to.peer), to.wide, int32(to.extent), uint16(to.parts), gpuUsage{to.use, to.signal}}, max(b.ends, i+1)
		b.lanes[i].nicSource, b.lanes[i].nicTarget = b.operand(to.source, true), uint32(to.target)
	}
}

// add reports whether there was room for m.
func (b *batch) add(m *move) bool {
	if max(b.sources+len(m.sources), b.targets+len(m.targets)) > warpThreads || b.moves > 0 && b.copies != (m.action == plan.Copy) {
		return false
	}
	b.copies = m.action == plan.Copy
	lane := &b.lanes[b.moves]
	lane.moveExtent, lane.move = int32(m.extent), gpuMove{
		firstSource: uint8(b.sources), sources: uint8(len(m.sources)), firstTarget: uint8(b.targets), targets: uint8(len(m.targets)),
		position: uint8(b.moves), input: uint8(len(m.sources)), action: actionOf(m),
	}
	b.moves++
	for i, o := range m.sources {
		b.lanes[b.sources].source, b.lanes[b.sources].weight = b.operand(o, true), 1
		if o.Place == plan.Input {
			lane.move.input = uint8(i)
		}
		if m.weights != nil {
			b.lanes[b.sources].weight = uint16(m.weights[i])
		}
		b.sources++
	}
	for _, o := range m.targets {
		b.lanes[b.targets].target = b.operand(o, false)
		b.targets++
	}
	return true
}

func actionOf(m *move) gpuAction {
	weighted := m.weights != nil
	switch {
	case m.multicast:
		return actionMulticast
	case m.action == plan.Accumulate && weighted:
		return actionWeightedAccumulate
	case m.action == plan.Accumulate:
		return actionAccumulate
	case m.action == plan.Reduce && weighted:
		return actionWeightedReduce
	case m.action == plan.Reduce:
		return actionReduce
	}
	return actionCopy
}

func (b *batch) operand(o operand, isSource bool) gpuOperand {
	if o.fansOut {
		return gpuOperand{uint32(b.step.channel), uint32(o.Rank), placeFanout}
	}
	if o.Place == plan.Slot {
		o.Rank = b.laneOf(o.Rank, isSource)
	}
	return gpuOperand{uint32(o.Chunk), uint32(o.Rank), placeInput + gpuPlace(o.Place-plan.Input)}
}

func (b *batch) finish() []gpuLane {
	for i := range b.moves {
		b.lanes[i].moves = uint8(b.moves)
	}
	return b.lanes[:max(b.ends, b.sources, b.targets)]
}

func (p *Program) directionOf(endLanes laneMap) gpuDirection {
	sends, receives := endLanes == nil, endLanes == nil
	for end := range endLanes {
		if !p.maps(end.peer) {
			return directionAny
		}
		sends, receives = sends || !end.receives, receives || end.receives
	}
	switch {
	case !receives:
		return directionMappedSends
	case !sends:
		return directionMappedReceives
	}
	return directionAny
}
