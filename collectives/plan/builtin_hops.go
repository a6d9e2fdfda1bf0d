package plan

import "slices"

// A hop takes a route's chunk from some ranks to others, each of which combines what it gets in order.
type hop struct {
	route
	from, to []int
	// ends says that the hop ends a reduction, and byHost that each source stands for its whole host.
	ends, byHost bool
	by           method
}

// A method is how a hop's chunk travels.
type method uint8

const (
	bySlot method = iota
	// byPut has the source write the target's output and signal, and byGet the target read the sources' inputs.
	byPut
	byGet
)

// A hopWriter turns hops into one rank's steps. It keeps chunks in the output or in scratch from one hop to
// the next, and orders the steps of different groups that touch the same chunk.
type hopWriter struct {
	author
	slotChunks int
	// held has the routes whose chunks have left the input.
	held map[route]Operand
	// These have the last step that wrote each chunk, and each group's last that touched it.
	lastWrite map[Operand]*StepBuilder
	lastUse   map[groupChunk]*StepBuilder
}

type groupChunk struct {
	group *GroupBuilder
	chunk Operand
}

func newHopWriter(a author, slotChunks int) *hopWriter {
	return &hopWriter{a, slotChunks, make(map[route]Operand), make(map[Operand]*StepBuilder), make(map[groupChunk]*StepBuilder)}
}

// A round has at most one slot to and from each peer. Every rank sends a round before it receives that
// round, so none can wait for another in a circle.
type round struct{ sends, receives []hop }

// write adds the steps of hops. Ranks that share several of them must list those in the same order.
func (w *hopWriter) write(g *GroupBuilder, lag int, hops []hop) {
	var rounds []round
	chunks := make(map[[2]int]int) // by sender and receiver
	next := func(from, to int, h hop) *round {
		// An owner gets each part from other relays, and so must not take two in one round.
		n := max(chunks[[2]int{from, to}], h.owner.part)
		chunks[[2]int{from, to}] = n + 1
		for len(rounds) <= n/w.slotChunks {
			rounds = append(rounds, round{})
		}
		return &rounds[n/w.slotChunks]
	}
	for _, h := range hops {
		if slices.Contains(h.from, w.rank) && h.by != byGet {
			for _, peer := range without(h.to, w.rank) {
				r := next(w.rank, peer, h)
				r.sends = append(r.sends, hop{route: h.route, to: []int{peer}, by: h.by})
			}
		}
		if !slices.Contains(h.to, w.rank) || !h.ends && len(without(h.from, w.rank)) == 0 {
			continue
		}
		// The sources of a reduction have sent as many chunks, and so agree on its round.
		var r *round
		for _, peer := range h.from {
			r = next(peer, w.rank, h)
		}
		r.receives = append(r.receives, h)
	}
	for _, r := range rounds {
		w.send(stepsByPeer(g, lag), r.sends)
		w.receive(stepsByPeer(g, lag), r.receives)
	}
}

// stepsByPeer returns a function that gives each peer its place in as few steps as a GPU can take.
func stepsByPeer(g *GroupBuilder, lag int) func(peer int) *StepBuilder {
	steps := make(map[int]*StepBuilder)
	return func(peer int) *StepBuilder {
		if steps[peer] == nil {
			if len(steps)%gpuWidth == 0 {
				g.Step().Lag(lag)
			}
			steps[peer] = g.last()
		}
		return steps[peer]
	}
}

func (w *hopWriter) send(stepFor func(peer int) *StepBuilder, hops []hop) {
	for i, h := range hops {
		s, peer := stepFor(h.to[0]), h.to[0]
		target := Peer(peer)
		if h.by == byPut {
			target = PeerOut(peer, h.output)
			s.Signal(peer)
		}
		// One move with several targets reads its source once.
		if i > 0 && hops[i-1].route == h.route && stepFor(hops[i-1].to[0]) == s {
			s.Also(target)
		} else {
			w.measure(s.Copy(target, w.read(s, h.route)), h.route)
		}
	}
}

func (w *hopWriter) receive(stepFor func(peer int) *StepBuilder, hops []hop) {
	for _, h := range hops {
		s, sources, weights := stepFor(h.from[0]), slotsOf(h.from...), make([]int, len(h.from))
		for i, rank := range h.from {
			weights[i] = 1
			if h.byHost {
				weights[i] = len(w.layout.hosts[w.layout.hostOf[rank]])
			}
			if rank == w.rank {
				sources[i] = w.read(s, h.route)
			} else if h.by == byGet {
				sources[i] = PeerIn(rank, h.input)
			}
		}
		switch target := w.store(s, h.route); {
		case h.by == byPut:
			s.Wait(h.from[0])
			continue
		case h.ends:
			w.weigh(s.Reduce(target, sources...), weights...)
		case len(sources) > 1:
			w.weigh(s.Accumulate(target, sources...), weights...)
		default:
			s.Copy(target, sources[0])
		}
		w.measure(s, h.route)
	}
}

// keepOwn copies what goes from this rank's input to its own output. In place that changes nothing, so
// no other step need wait for it.
func (w *hopWriter) keepOwn(g *GroupBuilder, routes []route) {
	stepFor := stepsByPeer(g, 0)
	for _, r := range routes {
		if r.source == w.rank && w.gets(r) {
			stepFor(w.rank).Copy(Out(r.output), In(r.input))
		}
	}
}

// setAside moves this rank's own chunks for hops to scratch. In place, what an early round brings could
// otherwise replace what a later one sends.
func (w *hopWriter) setAside(g *GroupBuilder, hops []hop) {
	stepFor := stepsByPeer(g, 0)
	for _, h := range hops {
		if h.source == w.rank {
			s := stepFor(w.rank)
			src := w.read(s, h.route)
			s.Copy(w.store(s, h.route), src)
		}
	}
}

func (w *hopWriter) gets(r route) bool { return r.target == w.rank || r.target == everyRank }

// read returns where a route's chunk is, and has s wait until it is there.
func (w *hopWriter) read(s *StepBuilder, r route) Operand {
	chunk, ok := w.held[r]
	if !ok {
		chunk = In(r.input)
	}
	key := w.inPlace(chunk)
	s.follow(w.lastWrite[key])
	w.lastUse[groupChunk{s.group, key}] = s
	return chunk
}

// store returns where to keep a route's chunk, and has s wait until nothing else needs that place.
func (w *hopWriter) store(s *StepBuilder, r route) Operand {
	if _, ok := w.held[r]; !ok && w.gets(r) {
		w.held[r] = Out(r.output)
	} else if !ok {
		w.held[r] = w.builder.Scratch(w.rank)
	}
	key := w.inPlace(w.held[r])
	for _, g := range s.group.draft.groups {
		s.follow(w.lastUse[groupChunk{g, key}])
	}
	w.lastWrite[key], w.lastUse[groupChunk{s.group, key}] = s, s
	return w.held[r]
}

// inPlace names a chunk of the output as the chunk of the input that it is in a call in place.
func (w *hopWriter) inPlace(o Operand) Operand {
	if header := &w.builder.header; o.Place == Output {
		return In(o.Chunk + header.Collective.Shape(w.rank, w.size, w.root).Shift*header.shardChunks())
	}
	return o
}

// follow has s wait for a step of a plan's other group, in place of any earlier step of that group.
func (s *StepBuilder) follow(other *StepBuilder) {
	if other != nil && other.group != s.group && (s.step.After == nil || s.step.After[0].Step < other.index) {
		s.step.After = nil
		s.After(other)
	}
}
