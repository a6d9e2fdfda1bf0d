package collectives

import (
	"cmp"
	"context"
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/loan"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A hostFlow is what is left of a flow. A transfer's label goes first, on channel 0, and
// then its slots take the channels in turn. A short transfer shares its label's slot.
type hostFlow struct {
	*flow
	// left has the indexes of the transfers that have not ended.
	left []int
	vc   abi.VC
	// channels is how many its slots take in turn.
	channels int
	// labelled and offset say how far the first transfer has got.
	labelled bool
	offset   int
}

// sharesLabel reports whether a transfer of n bytes goes in the slot of its label. One that a NIC could borrow does not.
func (e *hostExecutor) sharesLabel(n int) bool {
	return abi.LabelBytes+n <= e.slotBytes && (abi.LabelBytes+n < loan.MinBytes || e.job.allMapped)
}

func (e *hostExecutor) transfer(ctx context.Context, call *channel.Call, vc abi.VC, s *schedule) (err error) {
	longest, channels := 1, e.job.geometry.Channels
	if vc == abi.VCCollective {
		channels = e.job.hotChannels() // A SendRecv needs all the rings, to hold sends that wait for their receives.
	}
	e.flows = e.flows[:0]
	for n := range s.flows {
		// A literal would be built on the stack and then copied, which stalls a short call.
		e.flows = append(e.flows, hostFlow{})
		f := &e.flows[n]
		f.flow, f.left, f.vc, f.channels = &s.flows[n], s.flows[n].indexes, vc, channels
		for _, i := range f.left {
			longest = max(longest, s.transfers[i].buffer.Len())
		}
	}
	e.outputStores = e.channels.OutputStores(s.received())
	e.meter = e.comm.Meter(call, min(quick.CeilDiv(longest, e.slotBytes), channels))
	if vc != abi.VCCollective {
		err = e.runFlows(ctx, s)
		e.batch.End()
	} else if err = e.beginFlows(ctx, call, s); err == nil {
		err = e.runFlows(ctx, s)
		err = cmp.Or(err, e.end(ctx))
	}
	e.next = nil // It would keep the caller's buffer alive.
	e.meter.End(err)
	return err
}

func (e *hostExecutor) runFlows(ctx context.Context, s *schedule) error {
	for first := true; first || len(e.flows) > 0; first = false {
		e.blocked = e.blocked[:0]
		for i := range e.flows {
			f := &e.flows[i]
			if err := e.advance(ctx, f, s.transfers[f.left[0]].buffer.Bytes()); err != nil {
				return err
			}
		}
		if first && len(s.ownRecvs) > 0 {
			e.batch.Start()
			e.copyOwn(s) // while the first slots are on their way
		} else if err := e.endPass(ctx, len(e.flows) > 0 && len(e.blocked) == len(e.flows)); err != nil {
			return err
		}
		e.flows = slices.DeleteFunc(e.flows, func(f hostFlow) bool { return len(f.left) == 0 })
	}
	return nil
}

func (e *hostExecutor) copyOwn(s *schedule) {
	for n, i := range s.ownRecvs {
		began, dst := e.meter.Now(), s.transfers[i].buffer.Bytes()
		if !s.inPlace(n) {
			reduce.Copy(dst, s.transfers[s.ownSends[n]].buffer.Bytes(), e.outputStores)
		}
		e.meter.Copied(0, began)
	}
}

// endPass follows a turn for each flow. If all were blocked, it waits until one can go on.
func (e *hostExecutor) endPass(ctx context.Context, blocked bool) error {
	if blocked || e.batch.Unstarted() >= hotRingBytes {
		e.batch.Start()
	}
	if !blocked {
		return nil
	}
	if e.agreement != nil {
		if _, err := e.pollFingerprints(ctx); err != nil {
			return err
		}
	}
	return channel.AwaitAny(ctx, e.blocked)
}

// advance moves the label or the next slot of a flow's first transfer, if that need not wait.
func (e *hostExecutor) advance(ctx context.Context, f *hostFlow, data []byte) (err error) {
	began := e.meter.Now()
	ch, part := quick.Mod(quick.Div(f.offset, e.slotBytes), f.channels), data[f.offset:]
	if f.labelled {
		part = part[:min(len(part), e.slotBytes)]
	} else if !e.sharesLabel(len(data)) {
		part = nil
	}
	var took bool
	if f.receives {
		took, err = e.receive(ctx, f, ch, len(data), part)
	} else {
		took, err = e.send(ctx, f, ch, len(data), part)
	}
	if !took {
		return err
	}
	e.meter.Copied(ch, began)
	f.labelled, f.offset = true, f.offset+len(part)
	if !f.receives {
		e.next = data[f.offset:min(f.offset+len(part), len(data))]
	}
	if f.offset == len(data) {
		f.left, f.labelled, f.offset = f.left[1:], false, 0
	}
	return err
}

func (e *hostExecutor) send(ctx context.Context, f *hostFlow, ch, length int, part []byte) (bool, error) {
	to, err := e.channels.Sender(f.vc, f.peer, ch)
	if err != nil || !e.holds(to.CanSend()) {
		return false, err
	}
	if !f.labelled {
		e.batch.Add((*endpoint.Sender)(to).End())
		return true, (*endpoint.Sender)(to).Announce(ctx, length, abi.BytesType, part)
	}
	return true, e.batch.Send(ctx, (*endpoint.Sender)(to), part)
}

func (e *hostExecutor) receive(ctx context.Context, f *hostFlow, ch, length int, part []byte) (bool, error) {
	from, err := e.channels.Receiver(f.vc, f.peer, ch)
	if err != nil {
		return false, err
	}
	if !e.holds(from.CanRecv()) {
		if f.labelled {
			e.batch.LendTarget((*endpoint.Receiver)(from), part)
		}
		return false, nil
	}
	if f.labelled {
		return true, (*endpoint.Receiver)(from).RecvPart(ctx, part, e.outputStores, e.takeNext())
	}
	if e.agreement != nil {
		if err := e.agreement.VerifyPeer(ctx, f.peer); err != nil {
			return false, err
		}
	}
	e.batch.Add((*endpoint.Receiver)(from).End()) // A lone credit is not worth waking a proxy for.
	return true, (*endpoint.Receiver)(from).Expect(ctx, length, abi.BytesType, part)
}
