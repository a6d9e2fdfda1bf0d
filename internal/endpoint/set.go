package endpoint

import (
	"context"
	"math"
	"sync/atomic"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/wait"
)

// A Set is all of one rank's channels.
type Set struct {
	self      *Rank
	geometry  Geometry
	peers     []atomic.Pointer[ends] // nil until first use
	agreement Agreement
	// retired also stands for the ends that are made after Retire has looked.
	retired atomic.Bool
}

// NewSet returns the channels of a connected rank.
func NewSet(self *Rank) *Set {
	s := &Set{self: self, geometry: self.Geometry, peers: make([]atomic.Pointer[ends], len(self.Links))}
	s.agreement.set = s
	self.Log.Use(new(abi.CallLog))
	return s
}

// ends is this rank's ends of all channels to one peer, by VC and then by channel.
type ends struct {
	senders   [abi.VCs][]Sender
	receivers [abi.VCs][]Receiver
	header    headerChannel
	// sharesCache is what the latest cacheProbe of any of them found.
	sharesCache atomic.Bool
}

// endsTo returns the ends to a peer, and links it first if need be.
func (s *Set) endsTo(peer int) (*ends, error) {
	if e := s.peers[peer].Load(); e != nil {
		return e, nil
	}
	if s.self.Links[peer].Load() == nil {
		if err := s.self.Prepare(context.Background(), peer); err != nil {
			return nil, err
		}
	}
	s.peers[peer].CompareAndSwap(nil, s.newEnds(peer))
	return s.peers[peer].Load(), nil
}

func (s *Set) newEnds(peer int) *ends {
	e, row, channels := new(ends), s.self.Links[peer].Load().Row, s.geometry.Channels
	for c := range channels {
		out, in := abi.Column(c, int(ib.Send)), abi.Column(c, int(ib.Recv))
		to, from := newColumn(s, peer, c, out), newColumn(s, peer, c, in)
		if rings := s.self.Links[peer].Load().Loans; rings != nil {
			to.loans, from.loans = &rings.Out, &rings.In
		}
		for vc := range abi.VC(abi.VCs) {
			e.senders[vc] = append(e.senders[vc], Sender{End{column: to, state: row[out][vc], vc: vc}})
			e.receivers[vc] = append(e.receivers[vc], Receiver{End{column: from, state: row[in][vc], vc: vc}})
		}
		e.senders[abi.VCUser][c].slots, e.receivers[abi.VCUser][c].slots = &e.header.sent, &e.header.received
	}
	headerEnd := func(direction ib.Direction) End {
		index := abi.Column(channels, int(direction))
		return End{column: newColumn(s, peer, fault.None, index), state: row[index][0]}
	}
	e.header.to, e.header.from = headerEnd(ib.Send), headerEnd(ib.Recv)
	e.header.payloadTo = &e.senders[abi.VCCollective][0]
	return e
}

// Sender returns this rank's end of a channel to peer.
func (s *Set) Sender(vc abi.VC, peer, channel int) (*Sender, error) {
	e, err := s.checkedEnds("sender", peer, channel)
	if err != nil {
		return nil, err
	}
	return &e.senders[vc][channel], nil
}

// Receiver returns this rank's end of a channel from peer.
func (s *Set) Receiver(vc abi.VC, peer, channel int) (*Receiver, error) {
	e, err := s.checkedEnds("receiver", peer, channel)
	if err != nil {
		return nil, err
	}
	return &e.receivers[vc][channel], nil
}

func (s *Set) checkedEnds(op string, peer, channel int) (*ends, error) {
	rank := s.self.Rank
	switch {
	case peer < 0 || peer >= len(s.peers):
		return nil, fault.Invalid(op, rank, "there is no rank %d among %d", peer, len(s.peers))
	case peer == rank:
		return nil, fault.Invalid(op, rank, "a rank has no channel to itself")
	case channel < 0 || channel >= s.geometry.Channels:
		return nil, fault.Invalid(op, rank, "there is no channel %d among %d", channel, s.geometry.Channels)
	}
	return s.endsTo(peer)
}

// Retire waits for running calls to return, after which the set touches no shared memory.
// The communicator must have failed or closed.
func (s *Set) Retire() {
	s.retired.Store(true)
	wait.Until(math.MaxInt64, func() bool {
		retired := s.agreement.owner.retire()
		for peer := range s.peers {
			e := s.peers[peer].Load()
			for c := 0; e != nil && c < s.geometry.Channels; c++ {
				retired = e.senders[0][c].owner.retire() && retired
				retired = e.receivers[0][c].owner.retire() && retired
			}
		}
		return retired
	})
}
