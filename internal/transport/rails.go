package transport

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan/internal/abi"
)

// Many fabrics join only the NICs of one rail. No name or address says so reliably, so ranks ping some of their
// peers on other hosts, and a rail is a set of ranks that the answered pings connect.

// Rails returns each rank's rail, numbered from 0 in order of first appearance, or nil unless there are several.
// The caller must not change it.
func (ls *Links) Rails() []int {
	if n := ls.network; n != nil && n.rails != nil && slices.Max(n.rails) > 0 {
		return n.rails
	}
	return nil
}

// Rail returns the [Config.Rail] of this rank in a communicator that is made from this one.
func (ls *Links) Rail() *int {
	if n := ls.network; n != nil && n.rails != nil {
		return &n.rails[ls.self.Rank]
	}
	return nil
}

// A railOffer has a rank's [Config.Rail], and the names of its ports.
type railOffer struct {
	Rail  *int
	Ports []string
}

// findRails sets n.rails. All ranks call it.
func (n *network) findRails(ctx context.Context) error {
	offers, err := Gather(ctx, n.ls.cfg.Mesh, railOffer{n.ls.cfg.Rail, n.own.portNames()})
	if err != nil {
		return err
	}
	for _, offer := range offers {
		n.portNames = append(n.portNames, offer.Ports)
	}
	if !slices.ContainsFunc(offers, func(offer railOffer) bool { return offer.Rail == nil }) {
		n.rails = components(len(offers), func(rank int) int { return *offers[rank].Rail }, nil)
		return nil
	}
	// The first round has up to four peers for a rank, which is mostly enough to connect a fabric without rails.
	// The second has all pairs of a small job, and otherwise reaches two hosts each way.
	largest := n.ls.largestHost()
	var answered []int
	for _, distances := range [][2]int{{largest, largest + 1}, {1, max(2*largest, abi.SmallJob/2)}} {
		var pairs []*link
		for _, peer := range n.ls.peersAt(distances[0], distances[1]) {
			if n.unreachable[peer] == nil && !slices.Contains(answered, peer) {
				pairs = append(pairs, &link{path: Path{Peer: peer}})
			}
		}
		if _, err := n.tryEach(pairs, func(l *link) error { return n.ping(ctx, l.path.Peer) }); err != nil {
			return err
		}
		for _, l := range pairs {
			if n.unreachable[l.path.Peer] == nil {
				answered = append(answered, l.path.Peer)
			}
		}
		all, err := Gather(ctx, n.ls.cfg.Mesh, answered)
		if err != nil {
			return err
		}
		n.rails = components(len(all), func(rank int) int { return rank }, all)
		if slices.Max(n.rails) == 0 {
			return nil
		}
	}
	n.unanswered = slices.Max(n.rails) == len(n.rails)-1
	return nil
}

// largestHost returns the most ranks that any host has.
func (ls *Links) largestHost() int {
	return len(slices.MaxFunc(groups(ls.topology.Hosts), func(a, b []int) int { return len(a) - len(b) }))
}

// groups lists the ranks that have each number.
func groups(numbers []int) [][]int {
	ranks := make([][]int, slices.Max(numbers)+1)
	for rank, number := range numbers {
		ranks[number] = append(ranks[number], rank)
	}
	return ranks
}

// peersAt returns the ranks of other hosts that lie at a range of distances, either way round a circle of all ranks by host.
func (ls *Links) peersAt(least, most int) (peers []int) {
	hosts, size := ls.topology.Hosts, ls.size()
	circle := slices.Concat(groups(hosts)...)
	mine := slices.Index(circle, ls.self.Rank)
	for i, peer := range circle {
		inRange := func(distance int) bool { return least <= distance && distance <= most }
		if hosts[peer] != hosts[ls.self.Rank] && (inRange((i-mine+size)%size) || inRange((mine-i+size)%size)) {
			peers = append(peers, peer)
		}
	}
	return peers
}

// railNeighbours returns this rank's counterparts on the next host of its rail and on the previous.
func (n *network) railNeighbours() (peers []int) {
	rank := n.ls.self.Rank
	var hosts [][]int
	for _, ranks := range groups(n.ls.topology.Hosts) {
		if ranks = slices.DeleteFunc(ranks, func(other int) bool { return !n.sharesRail(other) }); len(ranks) > 0 {
			hosts = append(hosts, ranks)
		}
	}
	for h := 0; h < len(hosts) && len(hosts) > 1; h++ {
		next := hosts[(h+1)%len(hosts)]
		for i, from := range hosts[h] {
			if to := next[i%len(next)]; from == rank {
				peers = append(peers, to)
			} else if to == rank {
				peers = append(peers, from)
			}
		}
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}

func (n *network) sharesRail(peer int) bool {
	return n.rails == nil || n.rails[peer] == n.rails[n.ls.self.Rank]
}
