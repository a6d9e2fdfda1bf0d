package endpoint

import (
	"cmp"
	"context"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/reduce"
	"github.com/ibchan/ibchan/proxy"
)

// A Sender is the sending end of a channel.
type Sender struct{ end }

// End returns nil if s is nil.
func (s *Sender) End() *End {
	if s == nil {
		return nil
	}
	return &s.end
}

// Send copies a message into the ring, a slot at a time.
func (s *Sender) Send(ctx context.Context, p []byte) error { return s.send(ctx, p, nil) }

// send lends a message of one slot if lendable is set, to p. They are two parameters because what is lent escapes to
// the heap, and the messages of Send need not.
func (s *Sender) send(ctx context.Context, p, lendable []byte) error {
	if err := s.take(ctx, "send"); err != nil {
		return err
	}
	defer s.owner.leave()
	memory, err := s.hold("send", p)
	if err != nil {
		return err
	}
	defer memory.Release()
	for offset := 0; offset < len(p); offset += s.set.geometry.SlotBytes {
		n := min(len(p)-offset, s.set.geometry.SlotBytes)
		slot, err := s.Acquire(ctx, n)
		if err != nil {
			return err
		}
		if !s.lend(lendable) {
			s.fill(slot, p[offset:][:n])
		}
		s.sendLength(len(p)-offset, offset == 0)
		s.publish(n)
	}
	return nil
}

// Acquire returns the next slot once the peer has read its last contents, and
// the NIC has too.
func (s *Sender) Acquire(ctx context.Context, n int) ([]byte, error) {
	const op = "send"
	if err := s.check(ctx, op); err != nil {
		return nil, err
	}
	if err := s.awaitCached(ctx, op, s.state.Counter, s.state.Slot+1-uint64(s.set.geometry.Depth), &s.state.Freed, abi.AwaitedSlot); err != nil {
		return nil, err
	}
	s.probeCache(n, senderProbeBytes)
	if err := s.awaitQueue(ctx, op, s.queueLimit()); err != nil {
		return nil, err
	}
	if s.loans != nil {
		s.settleLoan()
	}
	return s.slot(n), nil
}

// fill copies src to where the peer, or this rank's NIC, will read it.
func (s *Sender) fill(dst, src []byte) { reduce.Copy(dst, src, s.Stores(len(src))) }

// Release hands the peer a slot that has been filled in place.
func (s *Sender) Release(n int) {
	s.sendLength(n, false)
	s.publish(n)
}

func (s *Sender) publish(n int) {
	if s.mapped() {
		s.advance()
		abi.Publish(abi.Counter(s.state.PeerCounter), s.state.Slot) // The store orders the payload before DATA_READY.
		s.tally.Count(uint64(n))
		return
	}
	s.postSlot(s.state.Ring+s.slotOffset(), s.keys[s.nic(s.slotLane())].LocalRing, n)
}

// postSlot has the NIC fill the peer's slot from local.
func (s *Sender) postSlot(local uint64, key uint32, n int) {
	e, lane := &s.state, s.slotLane()
	keys := &s.keys[s.nic(lane)]
	s.post(&proxy.Descriptor{
		Local: local, LocalKey: key,
		Remote: e.PeerRing + s.slotOffset(), RemoteKey: keys.RemoteRing, Bytes: uint64(n),
		Signal: e.PeerCounter + uint64(lane)*abi.Line, SignalKey: keys.RemoteControl, Add: uint64(e.Lanes),
		Lane: lane,
	}, e.Slot)
	s.advance()
	s.tally.Count(uint64(n))
}

// Post fills the peer's next slot from a window.
func (s *Sender) Post(ctx context.Context, src Range) error {
	const op = "send"
	if err := s.take(ctx, op); err != nil {
		return err
	}
	defer s.owner.leave()
	if err := src.check("src", s.set.self); err != nil {
		return s.errorIn(op, err)
	}
	if src.n > s.set.geometry.SlotBytes {
		return s.errorIn(op, fault.New(fault.ErrInvalid, "src has %d bytes, and a slot holds %d", src.n, s.set.geometry.SlotBytes))
	}
	slot, err := s.Acquire(ctx, src.n)
	if err != nil {
		return err
	}
	if !src.window.Users.Hold() {
		return s.errorIn(op, fault.New(fault.ErrInvalid, "the window is closed"))
	}
	defer src.window.Users.Release()
	rank := s.set.self.Rank
	s.sendLength(src.n, false)
	if s.mapped() {
		s.fill(slot, abi.Bytes(src.addr(rank), src.n))
		s.publish(src.n)
	} else {
		s.postSlot(src.addr(rank), s.windowKeys(src, s.slotLane()).Local, src.n)
	}
	return nil
}

// Signal raises the peer's count of signals.
func (s *Sender) Signal(ctx context.Context) error {
	const op = "signal"
	if err := s.take(ctx, op); err != nil {
		return err
	}
	defer s.owner.leave()
	if err := s.reserve(ctx, op); err != nil {
		return err
	}
	s.finish(&proxy.Descriptor{}, true)
	return nil
}

// Flush waits until no descriptor is outstanding.
func (s *Sender) Flush(ctx context.Context) error {
	const op = "flush"
	if err := s.take(ctx, op); err != nil {
		return err
	}
	defer s.owner.leave()
	if err := s.check(ctx, op); err != nil {
		return err
	}
	return s.awaitQueue(ctx, op, 1)
}

// Put writes to the peer's part of a window, and then signals if asked to.
func (s *Sender) Put(ctx context.Context, dst, src Range, signal bool) error {
	const op = "put"
	d, err := s.describe(ctx, op, dst, src, src, dst)
	if err != nil {
		return err
	}
	defer s.endCopy(dst, src)
	if s.mapped() {
		s.fill(abi.Bytes(d.Remote, dst.n), abi.Bytes(d.Local, src.n))
	}
	for limit := uint64(s.state.MaxPut); limit != 0 && d.Bytes > limit; {
		piece := cut(&d, limit)
		s.finish(&piece, false)
		if err := s.reserve(ctx, op); err != nil {
			return err
		}
	}
	s.finish(&d, signal)
	return nil
}

// Get reads the peer's part of a window.
func (s *Sender) Get(ctx context.Context, dst, src Range) error {
	const op = "get"
	d, err := s.describe(ctx, op, dst, src, dst, src)
	if err != nil {
		return err
	}
	defer s.endCopy(dst, src)
	s.tally.Count(d.Bytes)
	if s.mapped() {
		copy(abi.Bytes(d.Local, dst.n), abi.Bytes(d.Remote, src.n))
		return nil
	}
	for d.Bytes > 0 && err == nil {
		piece := cut(&d, min(d.Bytes, cmp.Or(uint64(s.state.MaxPut), d.Bytes)))
		piece.Lane = s.putLane() | proxy.Read
		s.post(&piece, 0)
		if d.Bytes > 0 {
			err = s.reserve(ctx, op)
		}
	}
	if err == nil && s.direct != nil {
		err = s.awaitQueue(ctx, op, 1) // No proxy is there to keep later requests behind the read.
	}
	return err
}

// describe checks a put or a get, waits for room, and returns its descriptor. local and remote are
// dst and src, in some order. Unless it fails, endCopy must follow.
func (s *Sender) describe(ctx context.Context, op string, dst, src, local, remote Range) (d proxy.Descriptor, err error) {
	if err := s.take(ctx, op); err != nil {
		return d, err
	}
	if err = checkRanges(s.set.self, dst, src); err != nil {
		err = s.errorIn(op, err)
	} else if err = s.reserve(ctx, op); err == nil && !holdMappings(dst, src) {
		err = s.errorIn(op, fault.New(fault.ErrInvalid, "the window is closed"))
	}
	if err != nil {
		s.owner.leave()
		return d, err
	}
	if remote.window.Addrs[s.peer] == 0 {
		s.endCopy(dst, src)
		return d, s.errorIn(op, fault.New(fault.ErrInvalid, "the peer's part of the window was closed before the ranks were linked, or a NIC between them could not register the window"))
	}
	d = proxy.Descriptor{Local: local.addr(s.set.self.Rank), Remote: remote.addr(s.peer), Bytes: uint64(src.n)}
	if !s.mapped() {
		d.LocalKey, d.RemoteKey = s.windowKeys(local, s.putLane()).Local, s.windowKeys(remote, s.putLane()).Remote
	}
	return d, nil
}

func (s *Sender) endCopy(dst, src Range) {
	releaseMappings(dst, src)
	s.owner.leave()
}

// cut takes the first n bytes off a descriptor.
func cut(d *proxy.Descriptor, n uint64) proxy.Descriptor {
	piece := *d
	piece.Bytes = n
	d.Local, d.Remote, d.Bytes = d.Local+n, d.Remote+n, d.Bytes-n
	return piece
}

func (s *Sender) reserve(ctx context.Context, op string) error {
	if err := s.check(ctx, op); err != nil {
		return err
	}
	return s.awaitQueue(ctx, op, s.set.geometry.QueueDepth)
}

func (s *Sender) windowKeys(r Range, lane uint32) abi.WindowKeys {
	return r.window.Keys[s.peer*int(s.state.NICs)+s.nic(lane)]
}

// putLane carries all puts and signals of the channel, so that a signal is
// behind them all.
func (s *Sender) putLane() uint32 { return uint32(s.channel) % s.state.Lanes }

// finish posts d, unless the peer is mapped, and signals if asked to.
func (s *Sender) finish(d *proxy.Descriptor, signal bool) {
	e := &s.state
	s.tally.Count(d.Bytes)
	if signal {
		e.Signals++
	}
	if s.mapped() {
		// The store is made even without a signal, since it orders the put before a later flush.
		abi.Counter(e.Signal).Store(e.Signals)
		return
	}
	d.Lane = s.putLane()
	if signal {
		d.Signal, d.SignalKey, d.Add = e.Signal, s.keys[s.nic(d.Lane)].RemoteControl, 1
	}
	s.post(d, e.Signals-1)
}
