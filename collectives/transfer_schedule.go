package collectives

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/internal/memrange"
)

// A flow is a call's transfers with one peer in one direction. They go one after another, and
// flows go side by side.
type flow struct {
	peer     int
	receives bool
	// indexes are of its transfers in the call, in order.
	indexes []int
}

// A schedule sorts a call's transfers into flows. It is kept from call to call, so as to
// allocate nothing.
type schedule struct {
	transfers []Transfer
	// flows are those with other ranks: first the sends, then the receives, each by distance.
	flows []flow
	peers []int
	// The rank's i'th send to itself matches its i'th receive from itself.
	ownSends, ownRecvs []int

	// routes are the transfers without their buffers, on which alone the flows depend.
	routes  []Transfer
	order   []int
	extents []extent
}

// An extent is the memory of one transfer.
type extent struct {
	memrange.Range
	index int
}

func (s *schedule) make(transfers []Transfer, rank, size int) {
	s.transfers = transfers
	if slices.EqualFunc(s.routes, transfers, func(a, b Transfer) bool { return a.peer == b.peer && a.receives == b.receives }) {
		return
	}
	s.flows, s.peers, s.routes, s.order = s.flows[:0], s.peers[:0], s.routes[:0], s.order[:0]
	s.ownSends, s.ownRecvs = nil, nil
	// The distance round the ring of ranks is the same at both ends, so they tend to turn to each
	// other at the same time.
	key := func(i int) int {
		t := &transfers[i]
		if t.receives {
			return size + (rank-t.peer+size)%size
		}
		return (t.peer - rank + size) % size
	}
	for i, t := range transfers {
		s.routes, s.order = append(s.routes, Transfer{peer: t.peer, receives: t.receives}), append(s.order, i)
	}
	slices.SortFunc(s.order, func(i, j int) int { return cmp.Or(key(i)-key(j), i-j) })
	for rest := s.order; len(rest) > 0; {
		n := 1
		for n < len(rest) && key(rest[n]) == key(rest[0]) {
			n++
		}
		switch t := &transfers[rest[0]]; {
		case t.peer != rank:
			s.flows, s.peers = append(s.flows, flow{t.peer, t.receives, rest[:n]}), append(s.peers, t.peer)
		case t.receives:
			s.ownRecvs = rest[:n]
		default:
			s.ownSends = rest[:n]
		}
		rest = rest[n:]
	}
	slices.Sort(s.peers)
	s.peers = slices.Compact(s.peers)
}

// received returns how many bytes the transfers write.
func (s *schedule) received() (n int) {
	for i := range s.transfers {
		if t := &s.transfers[i]; t.receives {
			n += t.buffer.Len()
		}
	}
	return n
}

// checkOwn refuses transfers of the rank with itself that do not form matching pairs.
func (s *schedule) checkOwn() error {
	pairs := min(len(s.ownSends), len(s.ownRecvs))
	for _, odd := range [][]int{s.ownSends[pairs:], s.ownRecvs[pairs:]} {
		if len(odd) > 0 {
			return fmt.Errorf("transfer %d: it is with rank %d itself, and nothing in the call matches it", odd[0], s.transfers[odd[0]].peer)
		}
	}
	for n := range pairs {
		i, j := min(s.ownSends[n], s.ownRecvs[n]), max(s.ownSends[n], s.ownRecvs[n])
		if a, b := s.transfers[i].buffer.Len(), s.transfers[j].buffer.Len(); a != b {
			return fmt.Errorf("transfer %d: it has %d bytes, and transfer %d, which matches it, %d", i, a, j, b)
		}
	}
	return nil
}

// inPlace reports whether the n'th pair of the rank's transfers with itself has one buffer.
func (s *schedule) inPlace(n int) bool {
	return address(&s.transfers[s.ownSends[n]].buffer) == address(&s.transfers[s.ownRecvs[n]].buffer)
}

// checkOverlaps refuses a buffer that is written and overlaps another.
func (s *schedule) checkOverlaps() error {
	s.extents = s.extents[:0]
	add := func(indexes ...int) {
		for _, i := range indexes {
			if b := &s.transfers[i].buffer; b.Len() > 0 {
				s.extents = append(s.extents, extent{rangeOf(b), i})
			}
		}
	}
	for _, f := range s.flows {
		add(f.indexes...)
	}
	add(s.ownRecvs...)
	for n, i := range s.ownSends {
		if !s.inPlace(n) {
			add(i)
		}
	}
	slices.SortFunc(s.extents, func(a, b extent) int { return cmp.Compare(a.Start, b.Start) })
	// Among the extents so far, written is the receive that reaches furthest, and used is the furthest of all.
	var written, used extent
	for _, e := range s.extents {
		rival := written
		if s.transfers[e.index].receives {
			rival, written = used, e
		}
		if e.Start < rival.End {
			return fmt.Errorf("transfer %d: it overlaps transfer %d, and one of them is written", max(e.index, rival.index), min(e.index, rival.index))
		}
		if e.End > used.End {
			used = e
		}
	}
	return nil
}
