package plan

import "fmt"

// A chunkKey names a chunk of a rank's Input, Output or Scratch.
type chunkKey struct {
	rank, chunk int32
	buffer      Place
}

// packed returns the key as an integer, which is faster in a map.
func (k chunkKey) packed() uint64 { return uint64(k.buffer)<<56 | uint64(k.rank)<<32 | uint64(k.chunk) }

func (k chunkKey) String() string {
	return fmt.Sprintf("chunk %d of the %s of rank %d", k.chunk, bufferWords[k.buffer], k.rank)
}

// A chunkState is what a chunk holds, and the accesses that the next must follow:
// the last write, and the last of the reads since then. Zero means none.
type chunkState struct {
	value       symbol
	write, read int32
}

// A dataFlow runs a plan on symbols, in one schedule. If all conflicting accesses
// turn out to be ordered, every other schedule gives the same results.
type dataFlow struct {
	*proof
	inPlace bool

	// Only the chunks that the plan names have a state.
	states    map[uint64]*chunkState
	symbols   symbolTable
	accesses  []chunkAccess
	conflicts []accessConflict

	// at is the current move, of this rank and on this channel.
	at            chunkAccess
	rank, channel int
	sources       []symbol
}

func (p *proof) follow(inPlace bool) error {
	f := dataFlow{proof: p, inPlace: inPlace, states: make(map[uint64]*chunkState), accesses: make([]chunkAccess, 1)}
	for _, v := range p.order {
		s := p.step(v)
		if s == nil {
			continue
		}
		f.rank, f.channel = p.rank(v), s.Channel
		for i := range s.Moves {
			f.at = chunkAccess{step: v, move: int32(i)}
			f.move(&s.Moves[i])
		}
	}
	if err := f.checkConflicts(); err != nil {
		return err
	}
	return f.checkOutputs()
}

// problem adds to the report.
func (f *dataFlow) problem(kind ProblemKind, text string, locations ...Location) {
	if f.inPlace {
		text = "in place, " + text
	}
	f.report.add(kind, text, locations...)
}

func (f *dataFlow) move(m *Move) {
	f.sources = f.sources[:0]
	for _, o := range m.Sources {
		f.sources = append(f.sources, f.read(o))
	}
	f.checkLengths(m)
	value := f.sources[0]
	if m.Action == Accumulate || m.Action == Reduce {
		value = f.symbols.combine(f.sources, m.Action == Reduce, f.at.step)
	} else if f.plan.Wide && f.symbols.nodes[value].stage == partialStage && !f.report.full(WrongChunk) {
		at := f.locate(f.at.step)
		f.problem(WrongChunk, fmt.Sprintf("(%v) copies a wide partial result, which only a reduction can read", at), at)
	}
	for _, o := range m.Targets {
		switch o.Place {
		case Slot:
			l := f.connectionOf[newConnectionKey(f.rank, o.Rank, f.channel)]
			l.carried = append(l.carried, value)
			if m.Action == Post {
				f.touch(f.key(m.Sources[0]), lendUse, [2]node{l.flushAfter(f.at.step), noNode})
			}
		case PeerOutput:
			f.put(m.Sources[0], o, value)
		case AllOutputs:
			for peer := range f.plan.Ranks {
				if peer != f.rank {
					f.put(m.Sources[0], Operand{Place: PeerOutput, Rank: peer, Chunk: o.Chunk}, value)
				}
			}
			f.write(m, Operand{Place: Output, Chunk: o.Chunk}, value)
		default:
			f.write(m, o, value)
		}
	}
}

func (f *dataFlow) read(o Operand) symbol {
	if o.Place == Slot {
		l := f.connectionOf[newConnectionKey(o.Rank, f.rank, f.channel)]
		value := l.carried[0]
		l.carried = l.carried[1:]
		return value
	}
	return f.touch(f.key(o), readUse, [2]node{f.at.step, noNode}).value
}

func (f *dataFlow) write(m *Move, target Operand, value symbol) {
	key := f.key(target)
	if source := m.Sources[0]; m.Action != Copy || source.Place == Slot || f.key(source) != key {
		f.touch(key, writeUse, [2]node{f.at.step, noNode}).value = value
	}
}

func (f *dataFlow) put(source, target Operand, value symbol) {
	l := f.connectionOf[newConnectionKey(f.rank, target.Rank, f.channel)]
	until := [2]node{l.waitAfter(f.at.step), l.flushAfter(f.at.step)}
	f.touch(f.key(source), lendUse, until)
	f.touch(f.key(target), putUse, until).value = value
}

// key returns the chunk that an operand of the current rank names.
func (f *dataFlow) key(o Operand) chunkKey {
	key := chunkOf(f.rank, o)
	return f.resolve(int(key.rank), key.buffer, o.Chunk)
}

// resolve gives a chunk that lies in both buffers its name in the output.
func (f *dataFlow) resolve(rank int, buffer Place, chunk int) chunkKey {
	if f.inPlace && buffer == Input {
		shape, chunks := f.plan.Shape(rank), f.plan.shardChunks()
		if i := chunk - shape.Shift*chunks; i >= 0 && i < shape.Outputs*chunks {
			buffer, chunk = Output, i
		}
	}
	return chunkKey{int32(rank), int32(chunk), buffer}
}

func (f *dataFlow) state(key chunkKey) *chunkState {
	state := f.states[key.packed()]
	if state == nil {
		state = &chunkState{value: f.initial(key)}
		f.states[key.packed()] = state
	}
	return state
}

// initial returns what a chunk holds when its rank starts.
func (f *dataFlow) initial(key chunkKey) symbol {
	shape, chunks := f.plan.Shape(int(key.rank)), f.plan.shardChunks()
	if f.inPlace && key.buffer == Output {
		if i := int(key.chunk) + shape.Shift*chunks; i >= 0 && i < shape.Inputs*chunks {
			key.buffer, key.chunk = Input, int32(i)
		}
	}
	return f.symbols.initial(key, chunks)
}

// checkLengths notes a move whose operands are at different positions in their shards. Such chunks may differ in
// length, and the move would cover only the shortest.
func (f *dataFlow) checkLengths(m *Move) {
	position := int32(noPosition)
	meet := func(other int32) {
		if position == noPosition {
			position = other
		} else if other != noPosition && other != position {
			f.report.WholeChunks = true
		}
	}
	for _, value := range f.sources {
		meet(f.symbols.nodes[value].position)
	}
	for _, operands := range [...][]Operand{m.Sources, m.Targets} {
		for _, o := range operands {
			if o.Place != Slot && o.Place != Scratch {
				meet(int32(o.Chunk % f.plan.shardChunks()))
			}
		}
	}
}
