package plan

import (
	"cmp"
	"slices"
)

// everyRank is the source of a reduction, and the target of a copy that all ranks get.
const everyRank = -1

// A route takes a chunk of one rank's input, or the reduction of all ranks', to a chunk of the output of
// one rank or of all. It goes by the relays of its owner, and through the owner's host.
type route struct {
	source, input, target, output int
	owner                         owner
}

// A router writes one rank's steps for a list of routes.
type router struct {
	author
	routes []route
	// oneHop has every host reduce for itself, in place of the owner's alone.
	oneHop bool
	// forwards says that some relay receives for other ranks of its host too, over several rounds.
	forwards bool
	// No rank puts more chunks in a slot, or needs more scratch.
	slotChunks, scratch int
}

// write gives the links inside the host to one group and those between hosts to another. The last
// hop lags, so the first group works on the next tile while the second has this one.
func (r router) write() {
	l, host := r.layout, r.layout.hostOf[r.rank]
	r.needs.Scratch, r.needs.SlotChunks, r.needs.Lag = r.scratch, r.slotChunks, 1
	w := newHopWriter(r.author, r.slotChunks)
	inside, between := r.group(), r.group()

	var direct, up, toOwner, fromOwner, down []hop
	for _, route := range r.routes {
		sources, targets := l.onHost(host, route.source), without(l.onHost(host, route.target), route.source)
		if route.source != everyRank && route.target != everyRank && l.hostOf[route.source] == l.hostOf[route.target] {
			direct = append(direct, hop{route: route, from: sources, to: targets})
			continue
		}
		relay, reduces := []int{l.relay(host, route.owner)}, route.source == everyRank
		first, later := r.methods(route)
		up = append(up, hop{route: route, from: sources, to: relay, ends: reduces && len(l.hosts) == 1, by: first})
		down = append(down, hop{route: route, from: relay, to: targets, by: later})
		if relay[0] != r.rank || len(l.hosts) == 1 {
			continue
		}
		from, via, to := r.relays(route.source, route.owner), r.relays(route.owner.rank, route.owner), r.relays(route.target, route.owner)
		if !reduces {
			to = without(to, from[0])
		}
		if r.oneHop {
			via, to = to, nil
		}
		toOwner = append(toOwner, hop{route: route, from: from, to: via, ends: reduces, byHost: true})
		fromOwner = append(fromOwner, hop{route: route, from: via[:1], to: to, by: later})
	}

	// What this host owns needs no NIC, so it waits on the way up and leads on the way down.
	ownsLast := func(a, b hop) int {
		return cmp.Compare(around(l.hostOf[a.owner.rank]-host-1, len(l.hosts)), around(l.hostOf[b.owner.rank]-host-1, len(l.hosts)))
	}
	slices.SortStableFunc(up, ownsLast)
	slices.SortStableFunc(down, func(a, b hop) int { return ownsLast(b, a) })
	w.write(inside, 0, append(direct, up...))
	w.keepOwn(inside, r.routes)
	if r.forwards {
		w.setAside(inside, toOwner)
	}
	w.write(between, 0, toOwner)
	w.write(between, 0, fromOwner)
	w.write(inside, 1, down)
	if r.zeroCopy && r.routes[0].target != everyRank {
		r.awaitReaders(inside)
	}
}

// methods says how a route's chunk reaches its first relay, and how it goes on from its owner's host.
func (r router) methods(route route) (first, later method) {
	first, later = bySlot, bySlot
	if r.zeroCopy && route.target == everyRank {
		first, later = byPut, byPut
	}
	if r.zeroCopy && route.source == everyRank {
		first = byGet
	}
	return first, later
}

// awaitReaders keeps a rank in the call while its host's relays read its input. Where all ranks get
// the results, those tell it as much.
func (r router) awaitReaders(g *GroupBuilder) {
	host := r.layout.hostOf[r.rank]
	if slices.Contains(r.layout.relays[host], r.rank) {
		g.forPeers(without(r.layout.hosts[host], r.rank), func(s *StepBuilder, peer int) { s.Signal(peer).Lag(1) })
	}
	g.forPeers(without(r.layout.relays[host], r.rank), func(s *StepBuilder, peer int) { s.Wait(peer).Lag(1) })
}
