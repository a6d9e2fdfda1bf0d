package endpoint

import (
	"context"

	"github.com/ibchan/ibchan/internal/abi"
)

// In the LL (low latency) protocol on host memory, a call fills a peer's slot before it sends its header. The header's
// stamp is then the flag for both, and the receiver is spared the cache miss on DATA_READY. The counters are still
// raised, for the calls that follow.
//
// It is for jobs of up to [abi.SmallJob] ranks that all map each other. The agreement keeps the memory mapped, and the
// ends have no queue to share, so they need no owner of their own.

// AgreeLL is AgreeWith for all ranks, and for a call as [Compared] returns it. It sends each peer its payload, which
// is empty or fits a slot. Payloads are by rank. Unless lengths is nil, each follows a label that has lengths[rank].
func (s *Set) AgreeLL(ctx context.Context, call *abi.Fingerprint, payloads [][]byte, lengths []int) (*Agreement, error) {
	a := &s.agreement
	if err := a.take(ctx, abi.VCCollective); err != nil {
		return nil, err
	}
	return a.opened(a.beginLL(ctx, call, payloads, lengths))
}

func (a *Agreement) beginLL(ctx context.Context, call *abi.Fingerprint, payloads [][]byte, lengths []int) error {
	peers, err := a.withFirstPeers(ctx, nil)
	if err != nil {
		return err
	}
	if a.from, err = a.set.appendHeaders(a.from[:0], peers); err != nil {
		return err
	}
	a.number(call)
	a.pending = a.from
	for _, h := range a.from {
		// This waits only for a peer that has yet to read an earlier call's slots, which needs no header.
		if p := payloads[h.to.peer]; lengths != nil {
			if err := h.payloadTo.sendLabel(ctx, lengths[h.to.peer], abi.BytesType, p); err != nil {
				return err
			}
		} else if len(p) > 0 {
			slot, err := h.payloadTo.Acquire(ctx, len(p))
			if err != nil {
				return err
			}
			h.payloadTo.fill(slot, p)
			h.payloadTo.Release(len(p))
		}
		h.expected = 0
		if err := h.to.announce(ctx, &a.mine, 0, false); err != nil {
			return err
		}
	}
	a.record(abi.VCCollective, false) // Here it takes no time from the call, which must wait for its peers anyway.
	return nil
}

// Arrived spins for about a microsecond, and reports whether all headers have come. It polls them together, so that
// their cache misses overlap.
func (a *Agreement) Arrived() bool {
	for spins := mappedSpins; spins > 0; spins -= len(a.pending) {
		arrived := 0
		for _, h := range a.pending {
			if abi.Reached(abi.Counter(h.from.headerStamp()).Load(), h.from.state.Slot+1) {
				arrived++
			}
		}
		if arrived == len(a.pending) {
			return true
		}
	}
	return false
}

// Payload returns the n bytes that came with a peer's header, which must have been verified. They are valid until
// ReleasePayload, which must come before End.
func (a *Agreement) Payload(peer, n int) []byte { return a.payloadFrom(peer).slot(n) }

// ReleasePayload hands the payload's slot back to the peer.
func (a *Agreement) ReleasePayload(peer int) { a.payloadFrom(peer).Release() }

// ExpectPayload is [Receiver.Expect] for a payload that follows a label and is a whole message.
func (a *Agreement) ExpectPayload(peer int, p []byte) error {
	return a.payloadFrom(peer).receiveLabel(a.Payload(peer, abi.LabelBytes+len(p)), len(p), abi.BytesType, p)
}

func (a *Agreement) payloadFrom(peer int) *Receiver {
	return &a.set.peers[peer].Load().receivers[abi.VCCollective][0]
}
