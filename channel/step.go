package channel

import (
	"context"

	"github.com/ibchan/ibchan/internal/fault"
)

// A Step works on one slot of several channels at once, in place: it can reduce
// what many peers sent in one pass, or send one result to many. To the other end
// of each channel, a run is a message of one slot.
//
// A Step can be run many times, by one goroutine at a time, and allocates only the first time.
type Step struct {
	To   []*Sender
	From []*Receiver

	out, in [][]byte
}

// Run waits for a slot of n bytes on each channel, calls work to read the slots
// in (by From) and fill the slots out (by To), and passes them all on. work must
// not keep them. n is from 1 to the size of a slot.
func (s *Step) Run(ctx context.Context, n int, work func(out, in [][]byte)) error {
	if work == nil {
		return fault.Invalid("step", fault.None, "there is no work function")
	}
	taken, err := s.take(ctx, n)
	defer s.leave(taken)
	if err != nil {
		return err
	}

	s.in, s.out = s.in[:0], s.out[:0]
	for _, r := range s.From {
		slot, err := r.acquire(ctx, n)
		if err != nil {
			return err
		}
		s.in = append(s.in, slot)
	}
	for _, to := range s.To {
		slot, err := to.acquire(ctx, n)
		if err != nil {
			return err
		}
		s.out = append(s.out, slot)
	}
	work(s.out, s.in)
	for _, to := range s.To {
		to.release(n)
	}
	for _, r := range s.From {
		r.release()
	}
	return nil
}

// end returns the i'th of the senders and then the receivers, or nil if that is.
func (s *Step) end(i int) *endpoint {
	if i < len(s.To) {
		if s.To[i] != nil {
			return &s.To[i].endpoint
		}
	} else if r := s.From[i-len(s.To)]; r != nil {
		return &r.endpoint
	}
	return nil
}

// take takes all the ends, and returns how many it got.
func (s *Step) take(ctx context.Context, n int) (int, error) {
	const op = "step"
	ends := len(s.To) + len(s.From)
	for i := range ends {
		e := s.end(i)
		if e == nil {
			return i, fault.Invalid(op, fault.None, "a channel is nil")
		}
		if err := e.take(ctx, op); err != nil {
			return i, err
		}
		if n < 1 || n > e.set.geometry.SlotBytes {
			return i + 1, e.errorIn(op, fault.New(fault.ErrInvalid, "%d bytes do not make a slot, which holds from 1 to %d", n, e.set.geometry.SlotBytes))
		}
	}
	return ends, nil
}

func (s *Step) leave(taken int) {
	for i := range taken {
		s.end(i).owner.leave()
	}
}
