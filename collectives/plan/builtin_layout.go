package plan

import "slices"

// A layout says which ranks share a host, and through which of them a host reaches the others.
type layout struct {
	// hosts has each host's ranks, with hosts in the order of their first ranks. hostOf is by rank.
	hosts  [][]int
	hostOf []int
	// relays has each host's ranks that exchange with other hosts. Those at one position share a rail.
	relays [][]int
	// position is, by rank, its own among its host's relays, or -1. serial counts the relays host by
	// host, and the other ranks apart from them.
	position, serial []int
	// mostRanks and fewestRelays are those of any host.
	mostRanks, fewestRelays int
}

func newLayout(job Job) *layout {
	l := &layout{hostOf: make([]int, job.Ranks), position: make([]int, job.Ranks), serial: make([]int, job.Ranks)}
	numbers := make(map[int]int)
	for rank, id := range job.Hosts {
		if _, ok := numbers[id]; !ok {
			numbers[id], l.hosts = len(l.hosts), append(l.hosts, nil)
		}
		l.hostOf[rank] = numbers[id]
		l.hosts[numbers[id]] = append(l.hosts[numbers[id]], rank)
	}
	if l.relays = onCommonRails(l.hosts, job.Rails); l.relays == nil {
		l.relays = l.hosts
	}
	counted := make(map[bool]int)
	l.fewestRelays = job.Ranks
	for host, ranks := range l.hosts {
		relays := l.relays[host]
		l.mostRanks, l.fewestRelays = max(l.mostRanks, len(ranks)), min(l.fewestRelays, len(relays))
		for _, rank := range ranks {
			l.position[rank] = slices.Index(relays, rank)
			l.serial[rank] = counted[l.position[rank] < 0]
			counted[l.position[rank] < 0]++
		}
	}
	return l
}

// onCommonRails returns each host's ranks on the rails that all hosts have, or nil if there are none.
func onCommonRails(hosts [][]int, rails []int) (relays [][]int) {
	if rails == nil {
		return nil
	}
	// Several ranks of a host may share a rail, and are then matched in order.
	type port struct{ rail, sharer int }
	var order []port
	ranksAt := make(map[port][]int)
	for host, ranks := range hosts {
		sharers := make(map[int]int)
		for _, rank := range ranks {
			p := port{rails[rank], sharers[rails[rank]]}
			sharers[p.rail]++
			ranksAt[p] = append(ranksAt[p], rank)
			if host == 0 {
				order = append(order, p)
			}
		}
	}
	order = slices.DeleteFunc(order, func(p port) bool { return len(ranksAt[p]) < len(hosts) })
	if len(order) == 0 {
		return nil
	}
	relays = make([][]int, len(hosts))
	for _, p := range order {
		for host, rank := range ranksAt[p] {
			relays[host] = append(relays[host], rank)
		}
	}
	return relays
}

// onHost lists the ranks of a host that a route's source or target stands for.
func (l *layout) onHost(host, rank int) []int {
	switch {
	case rank == everyRank:
		return l.hosts[host]
	case l.hostOf[rank] == host:
		return []int{rank}
	}
	return nil
}

// An owner is a rank whose host a chunk goes through. A shard that is cut has several parts.
type owner struct{ rank, part, parts int }

func whole(rank int) owner { return owner{rank, 0, 1} }

// relay returns the rank of a host that carries an owner's chunk to and from other hosts. That is the
// rank on the owner's rail or, if the hosts differ, each rank in turn.
func (l *layout) relay(host int, o owner) int {
	relays := l.relays[host]
	if l.position[o.rank] >= 0 && len(relays) == len(l.relays[l.hostOf[o.rank]]) {
		return relays[l.position[o.rank]]
	}
	return relays[(l.serial[o.rank]*o.parts+o.part)%len(relays)]
}

// mostCarried bounds the number of owners for which one rank is the relay.
func (l *layout) mostCarried() (owners int) {
	for _, ranks := range l.hosts {
		owners += (len(ranks) + l.fewestRelays - 1) / l.fewestRelays
	}
	return owners
}
