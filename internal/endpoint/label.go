package endpoint

import (
	"context"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
)

// Announce sends a label in a slot, and p behind it. The caller makes sure that p fits, and holds its memory.
func (s *Sender) Announce(ctx context.Context, count int, typ string, p []byte) error {
	if err := s.take(ctx, "send"); err != nil {
		return err
	}
	defer s.owner.leave()
	return s.sendLabel(ctx, count, typ, p)
}

func (s *Sender) sendLabel(ctx context.Context, count int, typ string, p []byte) error {
	slot, err := s.Acquire(ctx, abi.LabelBytes+len(p))
	if err != nil {
		return err
	}
	*abi.At[abi.Label](abi.Addr(slot)) = labelOf(count, typ)
	s.fill(slot[abi.LabelBytes:], p)
	s.Release(len(slot))
	return nil
}

// Expect receives what Announce has sent. If the label differs, it fails the communicator and leaves p as it is.
func (r *Receiver) Expect(ctx context.Context, count int, typ string, p []byte) error {
	if err := r.take(ctx, "recv"); err != nil {
		return err
	}
	defer r.owner.leave()
	slot, err := r.Acquire(ctx, abi.LabelBytes+len(p))
	if err != nil {
		return err
	}
	return r.receiveLabel(slot, count, typ, p)
}

func (r *Receiver) receiveLabel(slot []byte, count int, typ string, p []byte) error {
	if mine, theirs := labelOf(count, typ), *abi.At[abi.Label](abi.Addr(slot)); mine != theirs {
		return r.failLabel(r.peer, mine, theirs)
	}
	copy(p, slot[abi.LabelBytes:])
	r.Release()
	return nil
}

func labelOf(count int, typ string) abi.Label {
	l := abi.Label{Count: uint64(count)}
	copy(l.Type[:], typ)
	return l
}

// FailLength fails the communicator because a message has another count of bytes than this rank expects. It blames
// the message's source, for which the peer may be a relay.
func (r *Receiver) FailLength(source int, mine, theirs uint64) error {
	return r.failLabel(source, labelOf(int(mine), abi.BytesType), labelOf(int(theirs), abi.BytesType))
}

func (r *Receiver) failLabel(source int, mine, theirs abi.Label) error {
	return r.fail("recv", &fault.MismatchError{
		Rank: r.set.self.Rank, Peer: source,
		Mine: abi.Fingerprint{Count: mine.Count, Type: mine.Type}, Theirs: abi.Fingerprint{Count: theirs.Count, Type: theirs.Type},
	})
}
