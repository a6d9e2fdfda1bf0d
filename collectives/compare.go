package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/endpoint"
)

// peersOf returns the ranks that a rank compares a plan's calls with. Its fingerprint goes the way of its data, as far as p
// says. But a plan for registered buffers touches a peer's only once that peer has made the call, so there they go both ways.
func (j *job) peersOf(p *plan.Plan, rank int, registered bool) endpoint.Peers {
	var to, from []int
	if j.allMapped {
		// It costs next to nothing here to have a call that differs fail on every rank.
		for peer := range j.ranks {
			if peer != rank {
				to = append(to, peer)
			}
		}
		return endpoint.Peers{To: to, From: to}
	}
	connect := func(sender, receiver int) {
		if sender == rank {
			to = append(to, receiver)
		} else if receiver == rank {
			from = append(from, sender)
		}
	}
	for r := range p.Ranks {
		for _, s := range slices.Concat(p.Ranks[r].Groups...) {
			for _, peer := range slices.Concat(s.Signal, s.Flush) {
				connect(r, peer)
			}
			for _, peer := range s.Wait {
				connect(peer, r)
			}
			for _, m := range s.Moves {
				for _, o := range m.Sources {
					if o.Place >= plan.Slot {
						connect(o.Rank, r)
					}
				}
				for _, o := range expand(m.Targets, r, len(p.Ranks)) {
					if o.Place >= plan.Slot {
						connect(r, o.Rank)
					}
				}
			}
		}
	}
	if registered {
		to = union(to, from)
		return endpoint.Peers{To: to, From: to}
	}
	return endpoint.Peers{To: union(to), From: union(from), OneWay: len(union(to, from)) > len(union(from))}
}

// union returns the ranks that are in any of the lists, in rising order.
func union(lists ...[]int) []int {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))
}
