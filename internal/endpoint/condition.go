package endpoint

import (
	"context"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/wait"
)

// A Condition is something that one end of a channel would wait for.
type Condition struct {
	end     *End
	awaited abi.Awaited
}

// When returns the condition that what an end awaits has come.
func When(e *End, awaited abi.Awaited) Condition { return Condition{e, awaited} }

// Holds polls the counter that the condition waits on.
func (c Condition) Holds() bool {
	e := c.end
	if e == nil || e.column == nil || !e.owner.take(e.vc) {
		return true
	}
	defer e.owner.leave()
	if e.set.retired.Load() {
		return true
	}
	s := &e.state
	switch c.awaited {
	case abi.AwaitedSlot:
		want := s.Slot + 1 - uint64(e.set.geometry.Depth)
		if !abi.Reached(s.Freed, want) {
			s.Freed = abi.Counter(s.Counter).Load()
		}
		return abi.Reached(s.Freed, want)
	case abi.AwaitedData:
		return abi.Reached(abi.Counter(e.dataReady()).Load(), s.Slot+1)
	case abi.AwaitedCall:
		return abi.Reached(abi.Counter(e.headerStamp()).Load(), s.Slot+1)
	}
	return abi.Reached(abi.Counter(s.Signal).Load(), s.Signals+1)
}

// AwaitAny takes any type that is defined as [Condition], so that the slice need not be copied.
func AwaitAny[C ~struct {
	end     *End
	awaited abi.Awaited
}](ctx context.Context, conditions []C) error {
	const op = "wait"
	switch {
	case ctx == nil:
		return fault.NilContext(op, fault.None)
	case len(conditions) == 0:
		return fault.Invalid(op, fault.None, "there is nothing to wait for")
	}
	// A round of spins takes about a microsecond, whether it polls counters or helps the proxy.
	spins, helps := 64/len(conditions)+1, false
	for i := range conditions {
		c := Condition(conditions[i])
		if c.Holds() {
			return nil
		}
		if !c.end.mapped() {
			spins, helps = 4, helps || c.end.helps()
		}
	}
	w := Condition(conditions[0]).end.set.self
	backoff := wait.Backoff{Alone: w.Alone}
	var blamed *End
	var cause error
	for first := true; ; first = false {
		for range spins {
			if helps {
				w.Pool.Help()
			}
			for _, c := range conditions {
				if Condition(c).Holds() {
					return nil
				}
			}
		}
		if !helps && w.Pool.NeedsHelp() {
			w.Pool.Help() // A mapped peer may be waiting for what this rank has posted to another.
		}
		// The wait fails only after one more poll, since a peer may deliver and then leave.
		if cause != nil {
			return blamed.fail(op, cause)
		}
		if err := w.Word.Err(); err != nil {
			return err
		}
		waited := backoff.Pause()
		for i := 0; i < len(conditions) && cause == nil; i++ {
			c := Condition(conditions[i])
			blamed = c.end
			if first {
				blamed.tally.Stalls.Add(1)
			}
			cause = blamed.checkWait(ctx, c.awaited, waited)
		}
	}
}
