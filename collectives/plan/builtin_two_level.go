package plan

import "slices"

// In two-level plans, data crosses between hosts only from relay to relay, and reaches a host once. A
// reduction adds each host's ranks in order, and then the hosts in order. Each collective is a list
// of the routes of its chunks.

func (a author) twoLevelReduceScatter() {
	a.routeShards(func(o owner) route { return route{everyRank, o.rank*o.parts + o.part, o.rank, o.part, o} })
}

func (a author) twoLevelAllGather() {
	a.routeShards(func(o owner) route { return route{o.rank, o.part, everyRank, o.rank*o.parts + o.part, o} })
}

// routeShards makes each rank the owner of its shard.
func (a author) routeShards(routeOf func(owner) route) {
	r, parts := router{author: a, slotChunks: 1}, 1
	if l := a.layout; a.balance && l.fewestRelays < l.mostRanks {
		parts = l.fewestRelays
		a.builder.header.Chunks = parts
	}
	for i := range a.size * parts {
		r.routes = append(r.routes, routeOf(owner{i / parts, i % parts, parts}))
	}
	if r.routes[0].target != everyRank {
		r.scratch = parts * a.layout.mostCarried()
	}
	r.write()
}

// Two hosts that swap their partial results send no more than in two hops.
func (a author) twoLevelAllReduce() {
	a.routeChunks(everyRank, everyRank, a.owners(0, -1), len(a.layout.hosts) == 2)
}

// The other hosts share a rooted call's chunks, so that no host sends or receives more than one buffer.
func (a author) twoLevelBroadcast() {
	host := a.layout.hostOf[a.root]
	a.routeChunks(a.root, everyRank, a.owners(host, host), false)
}

func (a author) twoLevelReduce() {
	host := a.layout.hostOf[a.root]
	a.routeChunks(everyRank, a.root, a.owners(host, host), false)
}

// owners lists the relays of all hosts but one. Of two hosts it takes only the first, since that saves
// a hop, and no more relays than the second has.
func (a author) owners(first, except int) (owners []int) {
	if len(a.layout.hosts) <= 2 {
		return a.layout.relays[first][:a.layout.fewestRelays]
	}
	for host, relays := range a.layout.relays {
		if host != except {
			owners = append(owners, relays...)
		}
	}
	return owners
}

// In leader plans, only the relays of the root, or of rank 0, exchange between hosts, and in one hop.

func (a author) leaderAllReduce() { a.routeChunks(everyRank, everyRank, []int{a.root}, true) }
func (a author) leaderBroadcast() { a.routeChunks(a.root, everyRank, []int{a.root}, false) }
func (a author) leaderReduce()    { a.routeChunks(everyRank, a.root, []int{a.root}, false) }

func (a author) leaderReduceScatter() {
	a.routeByLeaders(a.size, func(rank int) route { return route{everyRank, rank, rank, 0, whole(0)} })
}

func (a author) leaderAllGather() {
	a.routeByLeaders(0, func(rank int) route { return route{rank, 0, everyRank, rank, whole(0)} })
}

// routeByLeaders has a route for each rank. All that go from one rank to another share a slot.
func (a author) routeByLeaders(scratch int, routeOf func(rank int) route) {
	r := router{author: a, slotChunks: a.size, scratch: scratch, oneHop: true}
	for rank := range a.size {
		r.routes = append(r.routes, routeOf(rank))
	}
	r.write()
}

// chunkRoutes cuts the shard into a chunk for each owner.
func (a author) chunkRoutes(source, target int, owners []int) (routes []route) {
	for chunk, rank := range owners {
		routes = append(routes, route{source, chunk, target, chunk, whole(rank)})
	}
	if len(owners) > 1 {
		a.builder.header.Chunks = len(owners)
	}
	return routes
}

func (a author) routeChunks(source, target int, owners []int, oneHop bool) {
	r := router{author: a, routes: a.chunkRoutes(source, target, owners), slotChunks: 1, oneHop: oneHop}
	if target != everyRank {
		r.scratch = min(a.layout.mostCarried(), len(owners))
	}
	r.write()
}

func (a author) leaderGather() {
	a.routeMessages([]int{a.root}, func(root, rank int) route { return route{rank, 0, root, rank, whole(root)} })
}

func (a author) leaderScatter() {
	a.routeMessages([]int{a.root}, func(root, rank int) route { return route{root, rank, rank, 0, whole(root)} })
}

func (a author) twoLevelAllToAll() {
	a.routeMessages(slices.Concat(a.layout.hosts...), func(to, from int) route { return route{from, to, to, from, whole(to)} })
}

// routeMessages has a message between each owner and each rank. Those of one host share a slot.
func (a author) routeMessages(owners []int, routeOf func(owner, rank int) route) {
	l := a.layout
	r := router{author: a, slotChunks: l.mostRanks, scratch: l.mostRanks * min(l.mostCarried(), len(owners))}
	if len(l.hosts) == 1 {
		r.slotChunks, r.scratch = 1, 0
	}
	all, forwarded := slices.Concat(l.hosts...), make(map[int]int)
	mostForwarded := 0
	for _, owner := range owners {
		// This rank has no part in what goes between other hosts.
		ranks := l.hosts[l.hostOf[a.rank]]
		if l.hostOf[owner] == l.hostOf[a.rank] {
			ranks = all
		}
		for _, rank := range ranks {
			r.routes = append(r.routes, routeOf(owner, rank))
		}
		// An owner that is off the common rails has its relay hold a message for each rank.
		if relay := l.relay(l.hostOf[owner], whole(owner)); relay != owner {
			forwarded[relay] += a.size
			mostForwarded = max(mostForwarded, forwarded[relay])
		}
	}
	r.scratch, r.forwards = r.scratch+mostForwarded, mostForwarded > 0
	r.write()
}

func (a author) leaderBarrier() {
	g, host := a.group(), a.layout.hostOf[a.rank]
	if leader := a.layout.relay(host, whole(0)); a.rank != leader {
		g.Step().Signal(leader)
		g.Step().Wait(leader)
		return
	}
	locals, leaders := without(a.layout.hosts[host], a.rank), without(a.relays(everyRank, whole(0)), a.rank)
	g.forPeers(locals, awaitTheirs)
	g.forPeers(leaders, signalThem)
	g.forPeers(leaders, awaitTheirs)
	g.forPeers(locals, signalThem)
}

func signalThem(s *StepBuilder, peer int) { s.Signal(peer) }

// relays lists an owner's relay on the host of a rank, or those on all hosts for everyRank.
func (a author) relays(rank int, o owner) []int {
	if rank != everyRank {
		return []int{a.layout.relay(a.layout.hostOf[rank], o)}
	}
	relays := make([]int, len(a.layout.hosts))
	for host := range relays {
		relays[host] = a.layout.relay(host, o)
	}
	return relays
}

func without(ranks []int, rank int) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(r int) bool { return r == rank })
}
