package collectives

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/reduce"
)

// needsOf returns what the steps of p need, which may be those of only some ranks.
func needsOf(p *plan.Plan) needs {
	n := needs{chunks: max(p.Chunks, 1), channels: max(p.Channels, 1), parts: 1}
	if p.Wide {
		n.width = reduce.MaxWidth
	}
	parts := make(map[int]int)
	for _, rank := range p.Ranks {
		n.scratchChunks = max(n.scratchChunks, rank.Scratch)
		for _, steps := range rank.Groups {
			for i := range steps {
				clear(parts)
				n.add(&steps[i], parts)
			}
		}
	}
	n.bounded = n.bounded || n.scratchChunks > 0
	n.registered = n.registered || n.shared[plan.Input] || n.shared[plan.Output]
	return n
}

func (n *needs) add(s *plan.Step, parts map[int]int) {
	n.lag = max(n.lag, s.Lag)
	for _, m := range s.Moves {
		n.reduces = n.reduces || m.Action == plan.Accumulate || m.Action == plan.Reduce
		n.registered = n.registered || m.Action == plan.Post
		for side, operands := range [][]plan.Operand{m.Sources, m.Targets} {
			for _, o := range operands {
				switch o.Place {
				case plan.Slot:
					parts[2*o.Rank+side]++
					n.bounded, n.parts = true, max(n.parts, parts[2*o.Rank+side])
				case plan.PeerInput:
					n.shared[plan.Input] = true
				case plan.PeerOutput, plan.AllOutputs:
					n.shared[plan.Output] = true
				}
			}
		}
	}
}

// expand replaces a multicast store by the stores that it stands for, this rank's
// first.
func expand(operands []plan.Operand, rank, size int) (all []plan.Operand) {
	for _, o := range operands {
		if o.Place != plan.AllOutputs {
			all = append(all, o)
			continue
		}
		all = append(all, plan.Operand{Place: plan.Output, Chunk: o.Chunk})
		for distance := 1; distance < size; distance++ {
			all = append(all, plan.Operand{Place: plan.PeerOutput, Rank: (rank + distance) % size, Chunk: o.Chunk})
		}
	}
	return all
}

// A lowering turns one rank's valid steps into what its paths can do.
type lowering struct {
	*Program
	rank, size int
	mapped     map[int]bool
	// stated has the weights and the shards of moves.
	stated  plan.Needs
	fanouts fanouts
}

// lower gives the program the rank's groups.
func (l *lowering) lower(p *plan.Plan) error {
	for i, steps := range p.Ranks[l.rank].Groups {
		lowered, err := l.group(i, steps)
		if err != nil {
			return fmt.Errorf("group %d, %w", i, err)
		}
		l.groups = append(l.groups, lowered)
	}
	if len(l.groups) == 0 {
		l.groups = make([][]step, 1) // The call must still be compared.
	}
	return nil
}

func (l *lowering) group(group int, steps []plan.Step) (lowered []step, err error) {
	inFlight := make(map[int][]int) // by channel, the peers whose NIC reads a buffer
	for i := range steps {
		s, err := l.step(plan.Ref{Group: group, Step: i}, &steps[i])
		if err != nil {
			return nil, fmt.Errorf("step %d: %w", i, err)
		}
		for _, to := range s.to {
			if (to.use == usePost || to.use == usePut) && !slices.Contains(inFlight[s.channel], to.peer) {
				inFlight[s.channel] = append(inFlight[s.channel], to.peer)
			}
		}
		lowered = append(lowered, s)
	}
	// The caller may reuse its buffers once the call has ended.
	for _, channel := range slices.Sorted(maps.Keys(inFlight)) {
		for peers := range slices.Chunk(inFlight[channel], warpThreads) {
			s := step{channel: channel, closing: true}
			for _, peer := range peers {
				s.sender(peer).use = useFlush
			}
			lowered = append(lowered, s)
		}
	}
	return lowered, nil
}

func (l *lowering) step(at plan.Ref, p *plan.Step) (step, error) {
	s := step{channel: p.Channel, lag: p.Lag, after: slices.Clone(p.After)}
	for i := range p.Moves {
		if err := l.move(&s, &p.Moves[i], plan.MoveRef{Ref: at, Move: i}); err != nil {
			return s, err
		}
	}
	for _, peer := range p.Signal {
		s.sender(peer).signal = true
	}
	for _, peer := range p.Flush {
		s.sender(peer).use = useFlush
	}
	for _, peer := range p.Wait {
		s.from = append(s.from, fromPeer{peer: peer, signal: true, extent: whole})
	}
	return s, nil
}

func (l *lowering) move(s *step, p *plan.Move, at plan.MoveRef) error {
	targets := expand(p.Targets, l.rank, l.size)
	m := move{action: p.Action, weights: l.stated.Weights[at], extent: l.extent(slices.Concat(p.Sources, targets))}
	if shard, ok := l.stated.Shards[at]; ok && l.uneven {
		m.extent = shard
	}
	if m.action == plan.Post {
		m.action = plan.Copy
	}
	for i, o := range p.Sources {
		source := operand{Operand: o, wide: l.width > 1 && m.weights != nil && m.weights[i] > 1}
		if source.wide && o.Place != plan.Slot && o.Place != plan.Scratch {
			return errors.New("it reads a wide partial result from a buffer, which cannot hold one")
		}
		if o.Place == plan.Slot {
			source.end = slices.IndexFunc(s.from, func(f fromPeer) bool { return f.peer == o.Rank })
			if source.end < 0 {
				source.end, s.from = len(s.from), append(s.from, fromPeer{peer: o.Rank, extent: m.extent})
			}
			source.Chunk = s.from[source.end].parts
			s.from[source.end].parts++
			s.from[source.end].wide = source.wide
			source.fansOut = l.fanouts.usesRing(at.Ref, o.Rank)
		} else if o.Place > plan.Slot && !l.mapped[o.Rank] {
			return l.get(s, &m, o, targets)
		}
		m.sources = append(m.sources, source)
	}
	var ring []operand // The fanout ring takes the place of all slots.
	for _, o := range targets {
		target := operand{Operand: o, wide: l.width > 1 && m.action == plan.Accumulate}
		if byNIC := !l.mapped[o.Rank]; byNIC && (o.Place == plan.PeerOutput || p.Action == plan.Post) {
			to := s.sender(o.Rank)
			to.use, to.source, to.target, to.extent = usePut, m.sources[0], o.Chunk, m.extent
			if p.Action == plan.Post {
				to.use, to.parts = usePost, 1
			}
			continue
		}
		if o.Place == plan.Slot {
			to := s.sender(o.Rank)
			target.end, target.Chunk = s.senderAt(o.Rank), to.parts
			to.use, to.parts, to.extent, to.wide = useSlot, to.parts+1, m.extent, target.wide
			if l.fanouts.usesRing(at.Ref, l.rank) {
				ring = []operand{{Operand: plan.Peer(l.rank), wide: target.wide, fansOut: true}}
				continue
			}
		}
		m.targets = append(m.targets, target)
	}
	m.targets = append(m.targets, ring...)
	m.multicast = p.Targets[0].Place == plan.AllOutputs && len(m.targets) == l.size
	if len(m.targets) > 0 {
		s.moves = append(s.moves, m)
	}
	return nil
}

// get has the NIC make a move whose source is at a peer that is not mapped. A NIC can fill only registered memory.
func (l *lowering) get(s *step, m *move, source plan.Operand, targets []plan.Operand) error {
	if m.action != plan.Copy || len(targets) != 1 || targets[0].Place != plan.Output {
		return fmt.Errorf("it reads the memory of rank %d, which a NIC can only copy to one chunk of the output", source.Rank)
	}
	s.sender(source.Rank)
	needsFlush := private.Of(l.owner.comm).NeedsFlush(source.Rank)
	s.gets = append(s.gets, get{operand{Operand: source, end: s.senderAt(source.Rank)}, targets[0].Chunk, m.extent, needsFlush})
	return nil
}

// extent picks the shortest of the buffers' chunks among operands. Within a shard
// none is longer than the one before. Uneven shards are those of the larger buffer.
func (l *lowering) extent(operands []plan.Operand) int {
	extent, rank := whole, func(chunk int) int { return chunk%l.chunks<<32 | chunk }
	for _, o := range operands {
		if o.Place == plan.Slot || o.Place == plan.Scratch {
			continue
		}
		chunk, ofOutput := o.Chunk, o.Place == plan.Output || o.Place == plan.PeerOutput
		if shift := l.shift(); ofOutput && shift > 0 {
			chunk += shift
		} else if !ofOutput && shift < 0 {
			chunk -= shift
		}
		if extent == whole || rank(chunk) > rank(extent) {
			extent = chunk
		}
	}
	return extent
}

// sender returns the step's use of the sender to a peer.
func (s *step) sender(peer int) *toPeer {
	i := s.senderAt(peer)
	if i < 0 {
		i, s.to = len(s.to), append(s.to, toPeer{peer: peer, extent: whole})
	}
	return &s.to[i]
}

// senderAt returns a peer's position in the step's to, or -1.
func (s *step) senderAt(peer int) int {
	return slices.IndexFunc(s.to, func(t toPeer) bool { return t.peer == peer })
}
