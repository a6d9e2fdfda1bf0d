package collectives

import (
	"cmp"
	"context"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
)

// In a job that has LL on host memory, an AllToAllV sends its labels as LL's payloads. A rank whose parts all share their
// labels' slots then needs no schedule. The others go on with their flows, and peers cannot tell the two apart.

// labels open such a call. They are kept, since the next call mostly has the same fingerprint.
type labels struct {
	// lengths is by rank.
	lengths     []int
	call        channel.Call
	fingerprint abi.Fingerprint
}

// unevenParts is a buffer of an AllToAllV.
type unevenParts struct {
	rest   []byte
	counts []int
	width  int
}

func partsOf(b ibchan.Buffer, counts []int) unevenParts {
	return unevenParts{b.Bytes(), counts, b.Type().Size()}
}

// next returns the part of a rank. Ranks must come in order.
func (p *unevenParts) next(rank int) []byte {
	part := p.rest[:p.counts[rank]*p.width]
	p.rest = p.rest[len(part):]
	return part
}

// fitsUnevenLL reports whether runUnevenLL can serve a call.
func (e *hostExecutor) fitsUnevenLL(recvCounts, sendCounts []int, elementBytes int) bool {
	return e.job.hasHostLL() && e.sharesLabel(max(slices.Max(recvCounts), slices.Max(sendCounts))*elementBytes)
}

func (e *hostExecutor) runUnevenLL(ctx context.Context, call *channel.Call, dst, src *unevenParts) error {
	e.meter = e.comm.Meter(call, 1)
	e.sources = e.sources[:0]
	for peer := range src.counts {
		e.sources = append(e.sources, src.next(peer))
	}
	own := e.sources[e.comm.Rank()]
	err := e.sendLabels(ctx, call)
	if err == nil {
		err = cmp.Or(e.receiveParts(ctx, dst, own), e.end(ctx))
	}
	e.meter.End(err)
	return err
}

// sendLabels begins a call whose part for each rank is in e.sources. Unless it fails, end must follow.
func (e *hostExecutor) sendLabels(ctx context.Context, call *channel.Call) (err error) {
	l, began := &e.labels, e.meter.Now()
	l.lengths = l.lengths[:0]
	for peer, part := range e.sources {
		l.lengths = append(l.lengths, len(part))
		if !e.sharesLabel(len(part)) {
			e.sources[peer] = nil
		}
	}
	if *call != l.call {
		l.call, l.fingerprint = *call, llFingerprint(*call)
	}
	e.agreement, err = e.channels.AgreeLL(ctx, &l.fingerprint, e.sources, l.lengths)
	clear(e.sources) // They would keep the caller's buffers alive.
	e.meter.Copied(0, began)
	return err
}

func (e *hostExecutor) receiveParts(ctx context.Context, dst *unevenParts, own []byte) error {
	err := e.awaitFingerprints(ctx)
	began := e.meter.Now()
	for peer := 0; peer < len(dst.counts) && err == nil; peer++ {
		if part := dst.next(peer); peer == e.comm.Rank() {
			copy(part, own)
		} else {
			err = e.agreement.ExpectPayload(peer, part)
		}
	}
	e.meter.Copied(0, began)
	return err
}

// beginFlows opens an AllToAllV, which has one send for each rank, in rank order. Unless it fails, end must follow.
func (e *hostExecutor) beginFlows(ctx context.Context, call *channel.Call, s *schedule) error {
	if !e.job.hasHostLL() {
		return e.begin(ctx, call, endpoint.Peers{To: s.peers, From: s.peers})
	}
	e.sources = e.sources[:0]
	for i := range s.transfers {
		if t := &s.transfers[i]; !t.receives {
			e.sources = append(e.sources, t.buffer.Bytes())
		}
	}
	e.flows = slices.DeleteFunc(e.flows, func(f hostFlow) bool { return !f.receives && e.sharesLabel(len(e.sources[f.peer])) })
	for i := range e.flows {
		e.flows[i].labelled = !e.flows[i].receives
	}
	return e.sendLabels(ctx, call)
}
