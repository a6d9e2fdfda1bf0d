package collectives

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A hostRelay is one two-level AllToAllV on host memory.
type hostRelay struct {
	*hostExecutor
	schedule                *relaySchedule
	dst, src                []byte
	rank                    uint32
	channelCount, slotBytes int
}

// A relayFlow is what is left of a flow.
type relayFlow struct {
	messages []relayedMessage
	in, out  streamPosition
	// Once the first message's header has passed, left counts its bytes that have yet to.
	opened bool
	left   uint64
}

// A streamPosition is the next byte of a connection's stream, whose slots take the channels in turn.
type streamPosition struct{ channel, offset int }

func (e *hostExecutor) relay(ctx context.Context, call *channel.Call, s *relaySchedule, dst, src []byte) (err error) {
	g := e.comm.Geometry()
	e.meter = e.comm.Meter(call, g.Channels)
	defer func() { e.meter.End(err) }()
	if err := e.begin(ctx, call, endpoint.Peers{To: s.peers, From: s.peers}); err != nil {
		return err
	}
	e.outputStores = e.channels.OutputStores(len(dst))
	r := hostRelay{e, s, dst, src, uint32(e.comm.Rank()), g.Channels, g.SlotBytes()}
	return cmp.Or(r.run(ctx), e.end(ctx))
}

func (r *hostRelay) run(ctx context.Context) error {
	var flows [relayFlows]relayFlow
	for i := range flows {
		flows[i].messages = r.schedule.flows[i]
	}
	for {
		r.blocked = r.blocked[:0]
		running := 0
		for i := range flows {
			if len(flows[i].messages) == 0 {
				continue
			}
			running++
			if err := r.advance(ctx, &flows[i]); err != nil {
				return err
			}
		}
		if running == 0 {
			return nil
		}
		if err := r.endPass(ctx, len(r.blocked) == running); err != nil {
			return err
		}
	}
}

// part returns a message's place in this rank's buffers. A relay has neither.
func (r *hostRelay) part(m *relayedMessage) (sent, received []byte) {
	offsets := r.schedule.offsets
	if m.source == r.rank {
		sent = r.src[offsets[m.target]:offsets[m.target+1]]
	}
	if m.target == r.rank {
		at := offsets[len(offsets)/2+int(m.source):]
		received = r.dst[at[0]:at[1]]
	}
	return sent, received
}

// A relayPiece is a header, or as much of a message as lies in one slot on either side.
type relayPiece struct {
	bytes int
	// from is nil at the message's source, and to at its target. There, own is the rest of the message.
	from *endpoint.Receiver
	to   *endpoint.Sender
	own  []byte
}

// advance moves the next piece of a flow, if that need not wait.
func (r *hostRelay) advance(ctx context.Context, f *relayFlow) error {
	m := &f.messages[0]
	sent, received := r.part(m)
	if m.source == m.target {
		began := r.meter.Now()
		reduce.Copy(received, sent, r.outputStores)
		r.meter.Copied(0, began)
		f.messages = f.messages[1:]
		return nil
	}
	p := relayPiece{bytes: headerBytes, own: sent}
	if m.target == r.rank {
		p.own = received
	}
	if f.opened {
		p.bytes = int(min(f.left, uint64(r.slotBytes-max(f.in.offset, f.out.offset))))
		p.own = p.own[uint64(len(p.own))-min(f.left, uint64(len(p.own))):]
	}
	if m.source != r.rank {
		from, err := r.channels.Receiver(abi.VCCollective, int(m.from), f.in.channel)
		if err != nil {
			return err
		}
		p.from = (*endpoint.Receiver)(from)
		if !r.holds(from.CanRecv()) {
			if m.target == r.rank && r.hasSlotToItself(f, f.in, p.bytes, m.inShared) {
				r.batch.LendTarget(p.from, p.own[:p.bytes])
			}
			return nil
		}
		if err := r.agreement.VerifyPeer(ctx, int(m.from)); err != nil {
			return err
		}
	}
	if m.target != r.rank {
		to, err := r.channels.Sender(abi.VCCollective, int(m.to), f.out.channel)
		if err != nil || !r.holds(to.CanSend()) {
			return err
		}
		p.to = (*endpoint.Sender)(to)
		r.batch.Add(p.to.End())
	}
	return r.move(ctx, f, &p)
}

// hasSlotToItself reports whether the next n bytes of a message are all that their slot holds, as a loan needs.
func (r *hostRelay) hasSlotToItself(f *relayFlow, at streamPosition, n int, shares bool) bool {
	return f.opened && at.offset == 0 && (n == r.slotBytes || uint64(n) == f.left && !shares)
}

// move takes a piece from its slot or buffer to the next, and passes on the slots that it ends.
func (r *hostRelay) move(ctx context.Context, f *relayFlow, p *relayPiece) (err error) {
	m, in, out := &f.messages[0], p.own, p.own
	if p.from != nil {
		if err := endpoint.TakeForStep(ctx, p.from.End(), p.bytes); err != nil {
			return err
		}
		defer endpoint.Leave(p.from.End())
		if in, err = p.from.Acquire(ctx, f.in.offset+p.bytes); err != nil {
			return err
		}
		in = p.from.Collect(in)[f.in.offset:]
	}
	if p.to != nil {
		if err := endpoint.TakeForStep(ctx, p.to.End(), p.bytes); err != nil {
			return err
		}
		defer endpoint.Leave(p.to.End())
		if out, err = p.to.Acquire(ctx, f.out.offset+p.bytes); err != nil {
			return err
		}
		out = out[f.out.offset:]
	}
	began := r.meter.Now()
	if f.opened {
		r.copyPiece(f, p, out[:p.bytes], in[:p.bytes])
		f.left -= uint64(p.bytes)
	} else if err := f.open(p, out, in); err != nil {
		return err
	}
	r.meter.Copied(max(f.in.channel, f.out.channel), began)

	ended, filled := f.left == 0, f.out.offset+p.bytes
	if p.to != nil && r.pass(&f.out, p.bytes, ended && !m.outShared) {
		p.to.Release(filled)
	}
	if p.from != nil && r.pass(&f.in, p.bytes, ended && !m.inShared) {
		p.from.Release()
	}
	if ended {
		f.messages, f.opened = f.messages[1:], false
	}
	return nil
}

// open writes, forwards or checks the header of the flow's first message.
func (f *relayFlow) open(p *relayPiece, out, in []byte) error {
	own := uint64(len(p.own))
	f.opened, f.left = true, own
	if p.from != nil {
		f.left = binary.LittleEndian.Uint64(in)
	}
	if p.to != nil {
		binary.LittleEndian.PutUint64(out, f.left)
	} else if f.left != own {
		return p.from.FailLength(int(f.messages[0].source), own, f.left)
	}
	return nil
}

func (r *hostRelay) copyPiece(f *relayFlow, p *relayPiece, out, in []byte) {
	switch m := &f.messages[0]; {
	case p.from == nil && r.hasSlotToItself(f, f.out, p.bytes, m.outShared) && r.batch.LendSource(p.to, in, true):
	case p.to != nil:
		reduce.Copy(out, in, p.to.Stores(p.bytes))
	default:
		reduce.Copy(out, in, r.outputStores) // If out was lent and holds the data, this returns at once.
	}
}

// pass moves a position past n bytes, which may end their stream, and reports whether it has left its slot.
func (r *hostRelay) pass(at *streamPosition, n int, ends bool) bool {
	at.offset += quick.RoundUp(n, headerBytes)
	switch {
	case ends:
		*at = streamPosition{}
	case at.offset == r.slotBytes:
		*at = streamPosition{channel: (at.channel + 1) % r.channelCount}
	}
	return at.offset == 0
}
