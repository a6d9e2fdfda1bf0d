package custom

import "slices"

// A Layout says which ranks share a host, and through which of them a host exchanges with a rank of another.
type Layout struct {
	// HostOf is by rank, and Hosts has each host's ranks in rising order.
	HostOf []int
	Hosts  [][]int
	rails  []int
	onRail map[hostRail][]int
	// serial numbers the ranks host by host.
	serial []int
}

type hostRail struct{ host, rail int }

// NewLayout takes each rank's host, numbered from 0 with no gaps, and its rail. rails is nil on a fabric without.
func NewLayout(hostOf, rails []int) *Layout {
	l := &Layout{
		HostOf: hostOf, Hosts: make([][]int, slices.Max(hostOf)+1), rails: rails,
		onRail: make(map[hostRail][]int), serial: make([]int, len(hostOf)),
	}
	for rank, host := range hostOf {
		l.Hosts[host] = append(l.Hosts[host], rank)
		if rails != nil {
			key := hostRail{host, rails[rank]}
			l.onRail[key] = append(l.onRail[key], rank)
		}
	}
	for i, rank := range slices.Concat(l.Hosts...) {
		l.serial[rank] = i
	}
	return l
}

// Relay returns the rank of a host that exchanges with owner, which on its own host is owner itself. It is on owner's
// rail if the host has a rank there. The candidates pair off by position if both hosts have as many, and otherwise take turns.
func (l *Layout) Relay(host, owner int) int {
	relays, owners := l.Hosts[host], l.Hosts[l.HostOf[owner]]
	turn := l.serial[owner]
	if l.rails != nil {
		if onRail := l.onRail[hostRail{host, l.rails[owner]}]; len(onRail) > 0 {
			relays, owners = onRail, l.onRail[hostRail{l.HostOf[owner], l.rails[owner]}]
			turn = l.HostOf[owner] + slices.Index(owners, owner)
		}
	}
	if len(relays) == len(owners) {
		turn = slices.Index(owners, owner)
	}
	return relays[turn%len(relays)]
}
