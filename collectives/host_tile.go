package collectives

import (
	"context"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A tile is one step's work in one round.
type tile struct {
	*hostRun
	step           *step
	ends           *ends
	replica, round int
	offset         int // in each chunk
}

// ready reports whether no peer would hold up the step, or else notes one that would.
func (t *tile) ready() bool {
	for i := range t.step.from {
		from, awaited := &t.step.from[i], t.ends.from[i].CanRecv()
		if from.signal {
			awaited = t.ends.from[i].CanWait()
		}
		if !t.tiling.skips(from.extent, t.offset) && !t.holds(awaited) {
			return false
		}
	}
	for i := range t.step.to {
		to := &t.step.to[i]
		if (to.use == useSlot || to.use == usePost) && !t.tiling.skips(to.extent, t.offset) && !t.holds(t.ends.to[i].CanSend()) {
			return false
		}
	}
	return true
}

func (e *hostExecutor) holds(c channel.Condition) bool {
	if c.Holds() {
		return true
	}
	e.blocked = append(e.blocked, c)
	return false
}

func (t *tile) run(ctx context.Context) error {
	if err := t.await(ctx); err != nil {
		return err
	}
	if err := t.get(ctx); err != nil {
		return err
	}
	// A channel.Step gives all its slots one length, so n is that of the longest.
	slots, n := &t.slots, 1
	slots.To, slots.From = slots.To[:0], slots.From[:0]
	for i := range t.step.from {
		if from := &t.step.from[i]; !from.signal && !t.tiling.skips(from.extent, t.offset) {
			slots.From, n = append(slots.From, t.ends.from[i]), max(n, t.tiling.slotBytes(from.parts, from.extent, t.offset, from.wide))
		}
		t.fromSlot = append(t.fromSlot[:i], len(slots.From)-1)
	}
	for i := range t.step.to {
		if to := &t.step.to[i]; to.use == useSlot && !t.tiling.skips(to.extent, t.offset) {
			slots.To, n = append(slots.To, t.ends.to[i]), max(n, t.tiling.slotBytes(to.parts, to.extent, t.offset, to.wide))
		}
		t.toSlot = append(t.toSlot[:i], len(slots.To)-1)
	}
	read, err := t.readLoan(ctx)
	if err != nil {
		return err
	}
	err = slots.Run(ctx, n, func(out, in [][]byte) {
		if read {
			return
		}
		for i := range t.step.moves {
			// Each replica starts at a different move, so that the links are evenly loaded.
			t.move(&t.step.moves[quick.Mod(i+t.replica, len(t.step.moves))], out, in)
		}
	})
	if err != nil {
		return err
	}
	return t.post(ctx)
}

// await compares the call with the step's senders, takes their signals, which have come, and waits for its flushes.
func (t *tile) await(ctx context.Context) (err error) {
	for i := 0; i < len(t.step.from) && err == nil; i++ {
		err = t.agreement.VerifyPeer(ctx, t.step.from[i].peer)
		if err == nil && t.step.from[i].signal {
			err = t.ends.from[i].Wait(ctx, 1)
		}
	}
	for i := 0; i < len(t.step.to) && err == nil; i++ {
		if t.step.to[i].use == useFlush {
			err = t.ends.to[i].Flush(ctx)
		}
	}
	return err
}

// get starts all of the step's gets, and waits for them, since the next step may read their targets.
func (t *tile) get(ctx context.Context) (err error) {
	gets := t.step.gets
	for i := 0; i < len(gets) && err == nil; i++ {
		g := &gets[i]
		err = t.ends.to[g.source.end].Get(ctx, t.region(plan.Output, g.target, g.extent), t.region(g.source.Place, g.source.Chunk, g.extent))
	}
	for i := 0; i < len(gets) && err == nil; i++ {
		err = t.ends.to[gets[i].source.end].Flush(ctx)
	}
	return err
}

// post does what the step leaves to the NIC, and signals.
func (t *tile) post(ctx context.Context) (err error) {
	for i := 0; i < len(t.step.to) && err == nil; i++ {
		switch to, sender := &t.step.to[i], t.ends.to[i]; {
		case to.use == usePost:
			err = sender.Post(ctx, t.region(to.source.Place, to.source.Chunk, to.extent))
		case to.use == usePut && to.signal:
			err = sender.PutSignal(ctx, t.region(plan.Output, to.target, to.extent), t.region(to.source.Place, to.source.Chunk, to.extent))
		case to.use == usePut:
			err = sender.Put(ctx, t.region(plan.Output, to.target, to.extent), t.region(to.source.Place, to.source.Chunk, to.extent))
		case to.signal:
			err = sender.Signal(ctx)
		}
	}
	return err
}

func (t *tile) buffer(place plan.Place) *ibchan.Buffer {
	if place == plan.Input || place == plan.PeerInput {
		return &t.src
	}
	return &t.dst
}

func (t *tile) region(place plan.Place, chunk, extent int) channel.Range {
	w, offset := t.buffer(place).Window()
	n := t.tiling.bytes(extent, t.offset)
	if n > 0 {
		offset += t.tiling.start(chunk) + t.offset
	}
	return w.Slice(offset, n)
}

func (t *tile) move(m *move, out, in [][]byte) {
	n := t.tiling.bytes(m.extent, t.offset)
	if n == 0 {
		return
	}
	began, ch := t.meter.Now(), t.replica*t.program.channels+t.step.channel
	t.sources = t.sources[:0]
	for i := range m.sources {
		t.sources = append(t.sources, t.locate(&m.sources[i], n, in, t.fromSlot))
	}
	result, place := t.sources[0], &m.sources[0]
	if t.lending && m.action == plan.Copy && place.Place == plan.Slot && t.step.from[place.end].parts == 1 {
		result = (*endpoint.Receiver)(t.ends.from[place.end]).Collect(result)
	}
	for i := range m.targets {
		o := &m.targets[i]
		target, stores := t.locate(o, n, out, t.toSlot), t.stores(m, i, n)
		if o.Place == plan.Slot && stores == reduce.Streamed {
			// Only the sender knows whether its peer shares this core's cache just now.
			stores = (*endpoint.Sender)(t.ends.to[o.end]).Stores(n)
		}
		switch {
		case i == 0 && m.action != plan.Copy:
			t.vacate(o, target)
			t.combine(m, target, stores)
			result, place = target, o
		case t.lendSource(o, out, result, place):
		default:
			if &target[0] != &result[0] {
				t.vacate(o, target)
				t.copy(target, result, stores, place)
			}
			if t.lending && !t.isStable(place) && t.isStable(o) {
				result, place = target, o
			}
		}
	}
	if m.action == plan.Copy {
		t.noteNext(m)
		t.meter.Copied(ch, began)
	} else {
		t.meter.Reduced(ch, began)
	}
}

// copy fetches the next input meanwhile if src, at place, is in a ring, and so needs no reads of memory.
func (t *tile) copy(dst, src []byte, stores reduce.Stores, place *operand) {
	var next []byte
	if place.Place == plan.Slot {
		next = t.takeNext()
	}
	reduce.CopyBefore(dst, src, stores, next)
}

// noteNext remembers the tile of the input that a copy will read in its next round.
func (t *tile) noteNext(m *move) {
	offset := t.offset + t.tiling.replicas*t.tiling.tile
	if n := t.tiling.bytes(m.extent, offset); n > 0 && m.sources[0].Place == plan.Input {
		t.next = t.src.Bytes()[t.tiling.start(m.sources[0].Chunk)+offset:][:n]
	}
}

// combine reduces the tile's sources into target.
func (t *tile) combine(m *move, target []byte, stores reduce.Stores) {
	// Package reduce numbers types and operators as they are numbered here.
	typ, op, divisor := reduce.Type(t.typ), reduce.Op(t.op), t.comm.Size()
	switch {
	case t.tiling.width == 1 || m.weights == nil && m.action == plan.Reduce:
	case m.action == plan.Accumulate:
		reduce.Accumulate(target, t.sources, m.weights, typ, op)
		return
	default:
		reduce.Finish(target, t.sources, m.weights, typ, op, divisor)
		return
	}
	if op == reduce.Avg && m.weights != nil && typ.IsFloat() {
		if m.action == plan.Accumulate {
			divisor = 0
			for _, weight := range m.weights {
				divisor += weight
			}
		}
		reduce.Mean(target, t.sources, m.weights, typ, divisor, stores)
		return
	}
	if op == reduce.Avg && m.action == plan.Accumulate {
		op = reduce.Sum
	}
	reduce.Into(target, t.sources, typ, op, divisor, stores)
}

func (t *tile) locate(o *operand, n int, slots [][]byte, slotOf []int) []byte {
	n = t.tiling.widen(n, o.wide)
	switch o.Place {
	case plan.Slot:
		return slots[slotOf[o.end]][o.Chunk*t.tiling.stride:][:n]
	case plan.Scratch:
		p := t.program
		set := t.replica*p.scratchDepth() + t.round%p.scratchDepth()
		return t.scratch[(set*p.scratchChunks+o.Chunk)*t.tiling.stride:][:n]
	case plan.PeerInput, plan.PeerOutput:
		return t.parts[o.Place-plan.PeerInput][o.Rank][t.tiling.start(o.Chunk)+t.offset:][:n]
	}
	return t.buffer(o.Place).Bytes()[t.tiling.start(o.Chunk)+t.offset:][:n]
}
