package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/loan"
)

// A NIC that can borrow buffers sends a tile from where it lies, and receives one where it belongs. It does so at a
// time of its own, before or after the step's turn, so no other step may be using that memory then.

// uses says which of a program's steps touch the caller's buffers.
type uses struct {
	// writers counts the moves that write each chunk of the output.
	writers []int
	// inputReaders lists the steps that read each chunk of the input.
	inputReaders [][]plan.Ref
}

func usesOf(p *Program) uses {
	u := uses{make([]int, p.shape.Outputs*p.chunks), make([][]plan.Ref, p.shape.Inputs*p.chunks)}
	for g, steps := range p.groups {
		for i, s := range steps {
			for _, m := range s.moves {
				for _, o := range m.sources {
					if o.Place == plan.Input {
						u.inputReaders[o.Chunk] = append(u.inputReaders[o.Chunk], plan.Ref{Group: g, Step: i})
					}
				}
				for _, o := range m.targets {
					if o.Place == plan.Output {
						u.writers[o.Chunk]++
					}
				}
			}
		}
	}
	return u
}

func (e *ends) borrowed() bool {
	return slices.ContainsFunc(e.to, func(s *channel.Sender) bool { return endpoint.Borrows((*endpoint.Sender)(s).End()) }) ||
		slices.ContainsFunc(e.from, func(r *channel.Receiver) bool { return endpoint.Borrows((*endpoint.Receiver)(r).End()) })
}

// lends reports whether the call may lend its buffers. Those in windows may be in use by peers too.
func (r *hostRun) lends() bool {
	return r.tiling.tile >= loan.MinBytes && r.program.host.borrowed && !r.program.registered
}

// lendTargets offers the step's receivers the places to which it would copy their slots.
func (t *tile) lendTargets() {
	for i := range t.step.moves {
		m := &t.step.moves[i]
		source, target := &m.sources[0], &m.targets[0]
		if m.action != plan.Copy || source.Place != plan.Slot || t.step.from[source.end].parts != 1 || !t.isFree(target) {
			continue
		}
		if n := t.tiling.bytes(m.extent, t.offset); n > 0 {
			t.batch.LendTarget((*endpoint.Receiver)(t.ends.from[source.end]), t.locate(target, n, nil, nil))
		}
	}
}

// isFree reports whether a target may be written before the step's other slots and signals have come.
func (t *tile) isFree(o *operand) bool {
	host := t.program.host
	if o.Place != plan.Output || host.writers[o.Chunk] != 1 {
		return false
	}
	input := o.Chunk + t.program.shift()
	if !t.inPlace || input < 0 || input >= len(host.inputReaders) {
		return true
	}
	for _, ref := range host.inputReaders[input] {
		if !t.replicas[t.replica][ref.Group].hasDone(ref.Step, t.round) {
			return false
		}
	}
	return true
}

// lendSource offers the sender of a slot a move's result in place of a copy, and reports whether it was taken.
// The result lies at place.
func (t *tile) lendSource(slot *operand, out [][]byte, result []byte, place *operand) bool {
	if t.singleCopy {
		return slot.Place == plan.Slot && t.peerLoans.Lend((*endpoint.Sender)(t.ends.to[slot.end]), result)
	}
	// A slot that was received is handed back before the NIC has read it.
	if !t.lending || slot.Place != plan.Slot || place.Place == plan.Slot || len(result) != len(out[t.toSlot[slot.end]]) {
		return false
	}
	return t.step.to[slot.end].parts == 1 && t.batch.LendSource((*endpoint.Sender)(t.ends.to[slot.end]), result, t.isStable(place))
}

// vacate comes before a move writes target, and takes back what has been lent of it.
func (t *tile) vacate(o *operand, target []byte) {
	if t.lending && o.Place != plan.Slot {
		t.batch.Vacate(target)
	}
}

// isStable reports whether what the step reads at o stays as it is for the rest of the call.
func (t *tile) isStable(o *operand) bool {
	writers := t.program.host.writers
	switch o.Place {
	case plan.Input:
		output := o.Chunk - t.program.shift()
		return !t.inPlace || output < 0 || output >= len(writers) || writers[output] == 0
	case plan.Output:
		return writers[o.Chunk] == 1
	}
	return false
}
