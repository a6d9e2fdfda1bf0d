package transport

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/ib"
)

// linkAcrossRails fills in l for a peer on another rail. One of the two ranks borrows its own host's ports on
// the other's rail. obstacle is why their own ports will not do.
func (n *network) linkAcrossRails(ctx context.Context, l *link, obstacle error) error {
	ports, err := n.portsTo(ctx, l.path.Peer, obstacle)
	if err != nil {
		return fmt.Errorf("to rank %d: %w", l.path.Peer, err)
	}
	if err := n.linkThrough(ctx, l, ports, n.reserve(ports, 1)); err != nil {
		return err
	}
	if ports.isBorrowed() {
		l.path.Refused = append(l.path.Refused, ib.Refusal{What: strings.Join(n.own.nicNames(), ", "), Reason: obstacle.Error()})
	}
	return nil
}

// portsTo settles with a peer on another rail which of the two borrows, and returns this rank's ports for their link.
// If neither can, both get a refusedError.
func (n *network) portsTo(ctx context.Context, peer int, obstacle error) (*portSet, error) {
	reason := obstacle
	for _, c := range n.crossings(peer) {
		var err error
		ports := &n.own
		if c.borrower != peer {
			ports, err = n.borrow(ctx, c.ports)
		}
		if _, err = swap(ctx, n.ls.cfg.Mesh, peer, true, err); !isRefused(err) {
			return ports, err
		}
		reason = fmt.Errorf("%w; rank %d cannot open %s: %s", reason, c.borrower, strings.Join(c.ports, ", "), err.Error())
	}
	return nil, refusedError{reason}
}

// A crossing is a way for one rank of a pair to reach the other's rail.
type crossing struct {
	borrower int
	ports    []string
}

// crossings lists the ways to join this rank and a peer on another rail, best first. Both ends get the same list.
func (n *network) crossings(peer int) []crossing {
	a, b := min(n.ls.self.Rank, peer), max(n.ls.self.Rank, peer)
	// A rank borrows on the half of the rails that follow its own, round a circle. So it opens at most half
	// of its host's ports, and all rails carry as many pairs.
	if count := slices.Max(n.rails) + 1; 2*((n.rails[b]-n.rails[a]+count)%count) > count {
		a, b = b, a
	}
	var known, guessed []crossing
	for _, ends := range [][2]int{{a, b}, {b, a}} {
		borrower, other := ends[0], ends[1]
		if ports := n.hostPorts(borrower, func(rank int) bool { return n.rails[rank] == n.rails[other] }); ports != nil {
			known = append(known, crossing{borrower, ports})
			continue
		}
		// The host's rank on that rail may be outside the communicator. Identical hosts give a rail's ports the same
		// names, unless those are seen to be on another rail here. The link's probe judges the guess.
		ports := n.portsOf(other)
		if ports != nil && n.hostPorts(borrower, func(rank int) bool { return slices.Equal(n.portsOf(rank), ports) }) == nil {
			guessed = append(guessed, crossing{borrower, ports})
		}
	}
	return append(known, guessed...)
}

// hostPorts returns the ports of the first rank that shares a host with neighbour and is wanted, or nil.
func (n *network) hostPorts(neighbour int, wanted func(rank int) bool) []string {
	hosts := n.ls.topology.Hosts
	for rank := range hosts {
		if hosts[rank] == hosts[neighbour] && wanted(rank) && n.portsOf(rank) != nil {
			return n.portsOf(rank)
		}
	}
	return nil
}

// portsOf names the ports that a rank uses, or is nil if no other rank can open them.
func (n *network) portsOf(rank int) []string {
	if kept := len(n.own.nics); len(n.portNames[rank]) >= kept {
		return n.portNames[rank][:kept]
	}
	return nil
}
