package collectives

import (
	"context"

	"github.com/ibchan/ibchan/channel"
)

// A stream is how far a transfer has got. Its label goes first, on channel 0, and
// then its slots take the channels in turn.
type stream struct {
	// behind is the stream to the same peer that comes before, or -1.
	behind   int
	labelled bool
	offset   int
	done     bool
}

type streamKey struct {
	peer     int
	receives bool
}

func (e *hostExecutor) transfer(ctx context.Context, call *channel.Call, agrees bool, transfers []Transfer) (err error) {
	longest, g := 1, e.comm.Geometry()
	for i := range transfers {
		if t := &transfers[i]; t.peer != e.comm.Rank() { // A copy to itself is timed as channel 0's.
			longest = max(longest, t.buffer.Len())
		}
	}
	e.meter = e.comm.Meter(call, min(ceilDiv(longest, g.SlotBytes()), g.Channels))
	defer func() { e.meter.End(err) }()
	if agrees {
		agreement, err := e.comm.Agree(ctx, call)
		if err == nil {
			err = agreement.End(ctx)
		}
		if err != nil {
			return err
		}
	}
	for left := e.open(transfers); left > 0; {
		e.blocked = e.blocked[:0]
		moved := false
		for i := range e.streams {
			s := &e.streams[i]
			if s.done || s.behind >= 0 && !e.streams[s.behind].done {
				continue
			}
			took, err := e.advance(ctx, &transfers[i], s)
			if err != nil {
				return err
			}
			if moved = moved || took; s.done {
				left--
			}
		}
		if !moved {
			if err := channel.AwaitAny(ctx, e.blocked); err != nil {
				return err
			}
		}
	}
	return nil
}

// open carries out the rank's transfers with itself, and returns how many others
// there are.
func (e *hostExecutor) open(transfers []Transfer) (left int) {
	if e.lastOf == nil {
		e.lastOf = make(map[streamKey]int)
	}
	clear(e.lastOf)
	e.streams = e.streams[:0]
	for i := range transfers {
		t := &transfers[i]
		key := streamKey{t.peer, t.receives}
		s := stream{behind: e.lastOf[key] - 1, done: t.peer == e.comm.Rank()}
		e.streams, e.lastOf[key] = append(e.streams, s), i+1
		if !s.done {
			left++
		} else if t.receives {
			began := e.meter.Now()
			copy(t.buffer.Bytes(), transfers[mateOf(transfers, i)].buffer.Bytes())
			e.meter.Copied(0, began)
		}
	}
	return left
}

// advance moves a transfer's label or its next slot, if that need not wait.
func (e *hostExecutor) advance(ctx context.Context, t *Transfer, s *stream) (took bool, err error) {
	g, rest := e.comm.Geometry(), t.buffer.Bytes()[s.offset:]
	ch, slot := s.offset/g.SlotBytes()%g.Channels, rest[:min(len(rest), g.SlotBytes())]
	began := e.meter.Now()
	if t.receives {
		took, err = e.receive(ctx, t, ch, s.labelled, slot)
	} else {
		took, err = e.send(ctx, t, ch, s.labelled, slot)
	}
	if took {
		e.meter.Copied(ch, began)
		if s.labelled {
			s.offset += len(slot)
		}
		s.labelled, s.done = true, s.offset == t.buffer.Len()
	}
	return took, err
}

func (e *hostExecutor) send(ctx context.Context, t *Transfer, ch int, labelled bool, slot []byte) (bool, error) {
	to, err := e.comm.Sender(t.peer, ch)
	if err != nil || !e.holds(to.CanSend()) {
		return false, err
	}
	if !labelled {
		return true, to.Announce(ctx, t.label())
	}
	return true, to.Send(ctx, slot)
}

func (e *hostExecutor) receive(ctx context.Context, t *Transfer, ch int, labelled bool, slot []byte) (bool, error) {
	from, err := e.comm.Receiver(t.peer, ch)
	if err != nil || !e.holds(from.CanRecv()) {
		return false, err
	}
	if !labelled {
		return true, from.Expect(ctx, t.label())
	}
	return true, from.Recv(ctx, slot)
}
