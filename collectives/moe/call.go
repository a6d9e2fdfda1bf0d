package moe

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
)

//abigen:export
type kind uint32

const (
	kindNone kind = iota
	kindDispatch
	kindCombine
	kindAllToAll
)

func (k kind) String() string {
	return [...]string{kindDispatch: "dispatch", kindCombine: "combine", kindAllToAll: "alltoall_rows"}[k]
}

// halves says which of a call's halves are made.
type halves uint8

const (
	sending halves = 1 << iota
	receiving
	both = sending | receiving
)

// The steps of a hop, in their order.
//
//abigen:export
const (
	// stepBegin turns to the other bank, which the call has just filled.
	stepBegin = 1 << iota
	stepSend
	// stepAgree compares the call with the peers'. It comes as late as it can, just before the call's first wait.
	stepAgree
	stepWait
	// stepEnd waits for the call's puts, so that none is in flight between calls.
	stepEnd
)

// A call is a checked call of any kind. The buffers of a half that it lacks are empty.
type call struct {
	kind            kind
	halves          halves
	stream          gpu.Stream
	in              Tokens
	sendCounts      ibchan.Buffer
	out             Received
	inRows, outRows int
}

// An executor does the stages of the engine's call on one kind of memory.
type executor interface {
	// stage copies the input and its routing to the rank's own slot.
	stage() error
	// hop takes some steps of the call's i'th hop.
	hop(ctx context.Context, i int, steps uint32) error
	// deliver keeps all sources' routing, and copies this rank's tokens to the output.
	deliver() error
	// weigh adds this rank's weighted results for each token, in the slot of the token's source.
	weigh() error
	// sum does the schedule's total, or else its hostSum.
	sum(total bool) error
}

// run makes the call, once check has passed its buffers and counted their rows.
func (e *engine) run(ctx context.Context, c *call, check func() error) error {
	op := c.kind.String()
	if err := custom.Usable(ctx, e.comm, op); err != nil {
		return err
	}
	if !e.turn.TryLock() {
		return custom.Invalid(e.comm, op, errors.New("another call is running"))
	}
	defer e.turn.Unlock()
	defer e.check.release()
	if !e.check.holds(e.near) || !e.check.holds(e.far) {
		return custom.Error(e.comm, op, ibchan.ErrClosed)
	}
	if err := check(); err != nil {
		return custom.Invalid(e.comm, op, err)
	}
	if err := unfinished.admit(e, c); err != nil {
		return custom.Invalid(e.comm, op, err)
	}
	e.call = *c
	err := e.execute(ctx)
	e.call = call{}
	// A refused launch has done nothing, so the call can be made again.
	if !errors.Is(err, ibchan.ErrInvalid) {
		unfinished.note(e, c)
	}
	return err
}

func (e *engine) hops() []hop {
	if e.call.kind == kindCombine {
		return e.combine
	}
	return e.dispatch
}

// execute runs the stages of the halves that the call has.
func (e *engine) execute(ctx context.Context) error {
	r := runner{engine: e, ctx: ctx}
	x, last := e.executor, len(e.hops())-1
	// A combine between hosts needs its first hop in order to send anything across.
	relays := e.call.kind == kindCombine && last > 0
	if e.call.halves&sending != 0 {
		if e.call.kind == kindCombine {
			r.do(x.weigh)
		} else {
			r.do(x.stage)
		}
		r.take(0, stepBegin|stepSend)
		if relays {
			r.take(0, stepAgree|stepWait)
			r.do(func() error { return x.sum(false) })
			r.take(last, stepSend)
		}
	}
	if e.call.halves&receiving != 0 {
		if !relays {
			r.take(0, stepAgree|stepWait)
		}
		if !relays && last > 0 {
			r.take(last, stepSend)
		}
		r.take(last, stepWait|stepEnd)
		if e.call.kind == kindCombine {
			r.do(func() error { return x.sum(true) })
		} else {
			r.do(x.deliver)
		}
	}
	r.flush()
	return r.err
}

// A runner runs stages until one fails. It joins consecutive steps of a hop, which on a GPU saves a launch.
type runner struct {
	*engine
	ctx     context.Context
	hop     int
	steps   uint32
	started bool
	err     error
}

func (r *runner) take(hop int, steps uint32) {
	if hop != r.hop {
		r.flush()
	}
	r.hop, r.steps = hop, r.steps|steps
}

func (r *runner) flush() {
	if r.steps != 0 && r.err == nil {
		r.note(r.executor.hop(r.ctx, r.hop, r.steps))
	}
	r.steps = 0
}

func (r *runner) do(stage func() error) {
	r.flush()
	if r.err == nil {
		r.note(stage())
	}
}

// note fails the communicator on any error but a refusal of the first stage, since peers wait for the rest.
func (r *runner) note(err error) {
	if err != nil && r.started {
		err = custom.Fail(r.comm, err)
	}
	r.started, r.err = true, custom.FailUnlessRefused(r.comm, err)
}

// compared returns what ranks must agree on. The window stands for the configuration.
func (e *engine) compared() channel.Call {
	return channel.Call{Collective: e.call.kind.String(), Count: int(e.maxTokens), Channels: 1, Digest: uint32(e.near.ID())}
}
