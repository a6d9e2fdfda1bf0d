package mixed

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A hostExecutor runs the steps on channel 0, in the caller's goroutine.
type hostExecutor struct {
	comm           *ibchan.Comm
	peers          []int
	reduce, gather hostPass
	// work is runStep, bound once so that a call allocates nothing.
	work func(out, in [][]byte)

	// These describe the call and the step in progress. first is the tile's first element in each shard.
	call        *call
	description channel.Call
	meter       ibchan.Meter
	seed        uint64
	step        *step
	does        action
	first, tile int

	// sums has the elements that are added at once, which stay in the first-level cache.
	sums [1024]float32
}

// A hostPass has the ends of each of its steps.
type hostPass struct {
	steps []step
	ends  []channel.Step
	lag   int
}

func newHostExecutor(comm *ibchan.Comm, s schedule) (*hostExecutor, error) {
	e := &hostExecutor{comm: comm, peers: s.peers()}
	e.work = e.runStep
	return e, cmp.Or(e.reduce.open(comm, s.reduce), e.gather.open(comm, s.gather))
}

func (p *hostPass) open(comm *ibchan.Comm, steps []step) error {
	*p = hostPass{steps: steps, ends: make([]channel.Step, len(steps)), lag: mostLag(steps)}
	for i, st := range steps {
		for _, peer := range st.peers[:st.receives] {
			from, err := comm.Receiver(int(peer), 0)
			if err != nil {
				return err
			}
			p.ends[i].From = append(p.ends[i].From, from)
		}
		for _, peer := range st.peers[st.receives:st.ends] {
			to, err := comm.Sender(int(peer), 0)
			if err != nil {
				return err
			}
			p.ends[i].To = append(p.ends[i].To, to)
		}
	}
	return nil
}

func (e *hostExecutor) run(ctx context.Context, c *call, _ gpu.Stream) error {
	e.call, e.description, e.seed = c, c.describe(1), c.rounding.seed
	if c.rounding.indirect {
		e.seed = binary.LittleEndian.Uint64(c.rounding.source.Bytes())
	}
	agreement, err := e.comm.Agree(ctx, &e.description, e.peers...)
	if err != nil {
		return err
	}
	e.meter = e.comm.Meter(&e.description, 1)
	err = e.runPass(ctx, &e.reduce, agreement)
	if err == nil && c.gathers() {
		err = e.runPass(ctx, &e.gather, agreement)
	}
	if errors.Is(err, ibchan.ErrInvalid) {
		// Another goroutine is using an end. Peers are waiting for the rest of the call.
		e.comm.Abort(err)
		err = e.comm.Err()
	}
	err = cmp.Or(err, agreement.End(ctx))
	e.meter.End(err)
	return err
}

func (e *hostExecutor) runPass(ctx context.Context, p *hostPass, agreement *channel.Agreement) error {
	limit, skips := e.call.tileLimit(e.comm.Geometry()), e.call.skips()
	for turn := range ceilDiv(e.call.shard, limit) + p.lag {
		for i := range p.steps {
			e.step = &p.steps[i]
			e.does, e.first = e.step.does&^skips, (turn-int(e.step.lag))*limit
			if e.first < 0 || e.first >= e.call.shard {
				continue
			}
			if e.step.receives > 0 {
				if err := agreement.Verify(ctx); err != nil {
					return err
				}
			}
			e.tile = min(limit, e.call.shard-e.first)
			if err := p.ends[i].Run(ctx, e.tile*e.width(actionReceiveFloat32|actionSendFloat32), e.work); err != nil {
				return err
			}
		}
	}
	return nil
}

// width returns the bytes of an element in a slot, which holds float32 if the step does any of the actions.
func (e *hostExecutor) width(wide action) int {
	if e.does&wide != 0 {
		return float32Bytes
	}
	return bfloat16Bytes
}

func (e *hostExecutor) runStep(out, in [][]byte) {
	defer e.meter.Reduced(0, e.meter.Now())
	shards := e.step.shards[:]
	if e.does&actionSeparate == 0 {
		e.move(int(shards[0]), out, in)
		return
	}
	for i := range in {
		e.move(int(shards[i]), nil, in[i:i+1])
	}
	for i := range out {
		e.move(int(shards[len(in)+i]), out[i:i+1], nil)
	}
}

// move makes one sum of a step, for the step's tile of a shard.
func (e *hostExecutor) move(shard int, out, in [][]byte) {
	c, start := e.call, shard*e.call.shard+e.first
	inWidth, outWidth, srcWidth := e.width(actionReceiveFloat32), e.width(actionSendFloat32), c.src.Type().Size()
	dstStart := e.first
	if c.gathers() {
		dstStart = start
	}
	for at, end := 0, min(e.tile, c.count-start); at < end; at += len(e.sums) {
		sums := e.sums[:min(len(e.sums), end-at)]
		for i := range sums {
			sums[i] = math.Float32frombits(1 << 31) // Adding to -0 changes no number.
		}
		for _, slot := range in[:e.step.before] {
			add(sums, slot[at*inWidth:], inWidth)
		}
		if e.does&actionReadSrc != 0 {
			add(sums, c.src.Bytes()[(start+at)*srcWidth:], srcWidth)
		} else if e.does&actionReadDst != 0 {
			add(sums, c.dst.Bytes()[(dstStart+at)*float32Bytes:], float32Bytes)
		}
		for _, slot := range in[e.step.before:] {
			add(sums, slot[at*inWidth:], inWidth)
		}
		e.finish(sums, shard, e.first+at)
		if e.does&actionWriteDst != 0 {
			store(c.dst.Bytes()[(dstStart+at)*float32Bytes:], sums, float32Bytes)
		}
		for i, slot := range out {
			if i == 0 {
				store(slot[at*outWidth:], sums, outWidth)
			} else {
				copy(slot[at*outWidth:], out[0][at*outWidth:][:len(sums)*outWidth])
			}
		}
	}
}

// finish divides and rounds the sums for a shard's elements from first on, if the step does that.
func (e *hostExecutor) finish(sums []float32, shard, first int) {
	if e.does&actionDivide != 0 {
		defer reduce.UseDefaultMode().Restore()
		ranks := float32(e.comm.Size())
		for i := range sums {
			sums[i] /= ranks
		}
	}
	switch {
	case e.does&(actionRoundInput|actionRoundPartial|actionRoundResult) == 0:
	case e.call.rounding.mode == modeStochastic:
		roundStochastically(sums, e.seed, e.comm.Rank(), shard, first)
	default:
		roundToNearest(sums)
	}
}

// add adds the first elements of b, which have the given width, to sums.
func add(sums []float32, b []byte, width int) {
	defer reduce.UseDefaultMode().Restore()
	if width == bfloat16Bytes {
		for i := range sums {
			sums[i] += math.Float32frombits(uint32(binary.LittleEndian.Uint16(b[2*i:2*i+2])) << 16)
		}
		return
	}
	for i := range sums {
		sums[i] += math.Float32frombits(binary.LittleEndian.Uint32(b[4*i : 4*i+4]))
	}
}

// store writes values as elements of the given width, which holds them exactly.
func store(b []byte, values []float32, width int) {
	if width == bfloat16Bytes {
		for i, v := range values {
			binary.LittleEndian.PutUint16(b[2*i:2*i+2], uint16(math.Float32bits(v)>>16))
		}
		return
	}
	for i, v := range values {
		bits := math.Float32bits(v)
		if math.IsNaN(float64(v)) {
			bits = quietNaN // Processors differ in which NaN an addition gives.
		}
		binary.LittleEndian.PutUint32(b[4*i:4*i+4], bits)
	}
}
