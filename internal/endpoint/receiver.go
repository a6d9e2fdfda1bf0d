package endpoint

import (
	"context"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/reduce"
	"github.com/ibchan/ibchan/proxy"
)

// A Receiver is the receiving end of a channel.
type Receiver struct{ end }

// End returns nil if r is nil.
func (r *Receiver) End() *End {
	if r == nil {
		return nil
	}
	return &r.end
}

// Recv copies a message out of the ring, a slot at a time.
func (r *Receiver) Recv(ctx context.Context, p []byte) error {
	if err := r.take(ctx, "recv"); err != nil {
		return err
	}
	defer r.owner.leave()
	return r.recv(ctx, p, r.set.OutputStores(len(p)), nil)
}

// RecvPart is Recv into a part of a call's output. stores and next are as for [reduce.CopyBefore].
func (r *Receiver) RecvPart(ctx context.Context, p []byte, stores reduce.Stores, next []byte) error {
	if err := r.take(ctx, "recv"); err != nil {
		return err
	}
	defer r.owner.leave()
	return r.recv(ctx, p, stores, next)
}

func (r *Receiver) recv(ctx context.Context, p []byte, stores reduce.Stores, next []byte) error {
	memory, err := r.hold("recv", p)
	if err != nil {
		return err
	}
	defer memory.Release()
	for offset := 0; offset < len(p); offset += r.set.geometry.SlotBytes {
		slot, err := r.acquirePart(ctx, offset, len(p))
		if err != nil {
			return err
		}
		reduce.CopyBefore(p[offset:][:len(slot)], r.Collect(slot), stores, next) // If p was lent and holds the data, this returns at once.
		r.Release()
	}
	return nil
}

// Forward passes n bytes from this ring to a sender's.
func (r *Receiver) Forward(ctx context.Context, to *Sender, n int, transform func(out, in []byte, offset int)) error {
	const op = "forward"
	if err := r.take(ctx, op); err != nil {
		return err
	}
	defer r.owner.leave()
	switch {
	case n < 0:
		return r.errorIn(op, fault.New(fault.ErrInvalid, "the length is %d", n))
	case to == nil || to.column == nil || to.set != r.set:
		return r.errorIn(op, fault.New(fault.ErrInvalid, "the sender is not of this communicator"))
	}
	if err := to.take(ctx, op); err != nil {
		return err
	}
	defer to.owner.leave()

	for offset := 0; offset < n; offset += r.set.geometry.SlotBytes {
		in, err := r.acquirePart(ctx, offset, n)
		if err != nil {
			return err
		}
		out, err := to.Acquire(ctx, len(in))
		if err != nil {
			return err
		}
		if transform == nil {
			to.fill(out, in)
		} else {
			transform(out, in, offset)
		}
		to.sendLength(n-offset, offset == 0)
		to.publish(len(out))
		r.Release()
	}
	return nil
}

// Wait waits for n more signals.
func (r *Receiver) Wait(ctx context.Context, n int) error {
	const op = "wait"
	if err := r.take(ctx, op); err != nil {
		return err
	}
	defer r.owner.leave()
	if n < 0 {
		return r.errorIn(op, fault.New(fault.ErrInvalid, "the number of signals is %d", n))
	}
	if err := r.check(ctx, op); err != nil {
		return err
	}
	r.state.Signals += uint64(n)
	return r.await(ctx, op, r.state.Signal, r.state.Signals, abi.AwaitedSignal)
}

// Acquire returns the next slot once it holds data and its credit can be posted.
func (r *Receiver) Acquire(ctx context.Context, n int) ([]byte, error) {
	const op = "recv"
	if err := r.check(ctx, op); err != nil {
		return nil, err
	}
	if err := r.awaitQueue(ctx, op, r.set.geometry.QueueDepth); err != nil {
		return nil, err
	}
	if n >= batchBytes && r.queue != nil {
		r.set.self.Pool.Offload()
	}
	if err := r.await(ctx, op, r.dataReady(), r.state.Slot+1, abi.AwaitedData); err != nil {
		return nil, err
	}
	r.probeCache(n, receiverProbeBytes)
	return r.slot(n), nil
}

// acquirePart acquires the slot at an offset in a message of n bytes.
func (r *Receiver) acquirePart(ctx context.Context, offset, n int) ([]byte, error) {
	slot, err := r.Acquire(ctx, min(n-offset, r.set.geometry.SlotBytes))
	if err != nil {
		return nil, err
	}
	return slot, r.checkLength(offset, n)
}

// Release hands the slot back to the peer.
func (r *Receiver) Release() {
	r.advance()
	r.credit(1)
}

// credit raises the peer's SLOT_FREE by the n slots that have been read since the last time.
func (e *End) credit(n uint64) {
	if e.mapped() {
		abi.Publish(abi.Counter(e.state.PeerCounter), e.state.Slot) // The store orders the reads of the slots before SLOT_FREE.
		return
	}
	e.post(&proxy.Descriptor{Signal: e.state.PeerCounter, SignalKey: e.keys[0].RemoteControl, Add: n}, e.state.Slot-n)
}
