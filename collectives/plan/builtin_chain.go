package plan

import "slices"

// Chain plans reduce in rank order in any layout. A chunk's partial result goes from each run of ranks to the
// next, unrounded. The host of the last run finishes it, and sends the result back to the hosts that want it.

// chainLag lets a host feed the chain with later tiles while an earlier one's result is on its way back.
const chainLag = 2

func (a author) chainReduceScatter() {
	var routes []route
	for host, relays := range a.layout.relays {
		others := slices.DeleteFunc(slices.Clone(a.layout.hosts[host]), func(rank int) bool { return a.layout.position[rank] >= 0 })
		for _, rank := range slices.Concat(relays, others) {
			routes = append(routes, route{everyRank, rank, rank, 0, whole(rank)})
		}
	}
	// Each host has other results, so the last sends to as many of them itself as a rank should link.
	a.writeChain(routes, (len(a.layout.hosts)-2)/(gpuWidth-1)+1)
}

// Every host passes the result on once, so that none sends it twice.
func (a author) chainAllReduce() {
	a.writeChain(a.chunkRoutes(everyRank, everyRank, a.owners(0, -1)), len(a.layout.hosts))
}

func (a author) chainReduce() { a.writeChain(a.chunkRoutes(everyRank, a.root, a.owners(0, -1)), 1) }

// A rankRun is the ranks from first up to end, which share a host.
type rankRun struct{ host, first, end int }

// runs cuts the ranks where the host changes, and where a GPU's move could take no more sources.
func (l *layout) runs() []rankRun {
	runs, room := []rankRun{{host: l.hostOf[0]}}, gpuWidth
	for rank, host := range l.hostOf {
		if room == 0 || host != runs[len(runs)-1].host {
			runs, room = append(runs, rankRun{host, rank, rank}), gpuWidth-1 // The partial result is a source too.
		}
		runs[len(runs)-1].end++
		room--
	}
	return runs
}

// rounds cuts routes into lists in which no two have the same relay on any host.
func (l *layout) rounds(routes []route) (rounds [][]route) {
	alike := func(a, b int) bool { return l.hostOf[a] == l.hostOf[b] && l.position[a] < 0 == (l.position[b] < 0) }
	first := 0
	for i := 1; i <= len(routes); i++ {
		if i == len(routes) || i-first == l.fewestRelays || !alike(routes[first].owner.rank, routes[i].owner.rank) {
			rounds, first = append(rounds, routes[first:i]), i
		}
	}
	return rounds
}

// A chainWriter writes one rank's steps of a chain. All ranks take the rounds in one order, and the runs of each
// round, so none can wait for another in a circle.
type chainWriter struct {
	*hopWriter
	runs []rankRun
	// host is this rank's, and last that of the last run.
	host, last int
	// A result goes back through lines of up to span hosts, each of which starts at the last.
	span int
	// carry holds a partial result between two runs of one host, once there have been such.
	carry *Operand
}

func (a author) writeChain(routes []route, span int) {
	l := a.layout
	w := chainWriter{hopWriter: newHopWriter(a, 1), runs: l.runs(), host: l.hostOf[a.rank], last: l.hostOf[a.size-1], span: span}
	var ownRuns []int
	crossings := 0
	for i, run := range w.runs {
		if run.host == w.host {
			ownRuns = append(ownRuns, i)
		}
		if i > 0 && run.host != w.runs[i-1].host {
			crossings++
		}
	}
	a.builder.header.Wide = len(w.runs) > 1
	a.needs.SlotChunks, a.needs.Lag, a.needs.Scratch = 1, chainLag, min(len(w.runs)-1-crossings, 1)
	if routes[0].target != everyRank {
		a.needs.Scratch += min(l.mostCarried(), len(routes))
	}

	// Results have a group of their own, unless the chain comes back to a host and so may need the same links.
	forward, back := a.group(), a.group()
	if crossings >= len(l.hosts) {
		back = forward
	}
	rounds := l.rounds(routes)
	for _, round := range rounds {
		for _, run := range ownRuns {
			w.addRun(forward, run, round)
		}
	}
	var down []hop
	for _, round := range rounds {
		w.sendBack(back, round)
		for _, r := range round {
			down = append(down, hop{route: r, from: []int{l.relay(w.host, r.owner)}, to: l.onHost(w.host, r.target)})
		}
	}
	w.write(forward, chainLag, down)
}

// addRun has the ranks of one of this host's runs send their inputs to a round's relays, which add them.
func (w *chainWriter) addRun(g *GroupBuilder, run int, round []route) {
	var sends []hop
	var relayed []route
	for _, r := range round {
		if relay := w.layout.relay(w.host, r.owner); relay == w.rank {
			relayed = append(relayed, r)
		} else if w.runs[run].first <= w.rank && w.rank < w.runs[run].end {
			sends = append(sends, hop{route: r, to: []int{relay}})
		}
	}
	w.send(stepsByPeer(g, 0), sends)
	for _, r := range relayed {
		w.relay(g.Step(), run, r)
	}
}

// relay has s add a run's inputs to the partial result of the runs before it.
func (w *chainWriter) relay(s *StepBuilder, run int, r route) {
	var sources []Operand
	if run > 0 {
		sources = append(sources, w.partialAt(run-1, r))
	}
	for rank := w.runs[run].first; rank < w.runs[run].end; rank++ {
		if rank == w.rank {
			sources = append(sources, w.read(s, r))
		} else {
			sources = append(sources, Peer(rank))
		}
	}
	switch weight := max(w.runs[run].first, 1); {
	case run == len(w.runs)-1:
		w.weigh(s.Reduce(w.store(s, r), sources...), weight)
	case len(sources) == 1:
		s.Copy(w.partialAt(run+1, r), sources[0])
	default:
		w.weigh(s.Accumulate(w.partialAt(run+1, r), sources...), weight)
	}
	w.measure(s, r)
}

// partialAt returns the place by which this relay exchanges a partial result with that of an adjacent run.
func (w *chainWriter) partialAt(run int, r route) Operand {
	if host := w.runs[run].host; host != w.host {
		return Peer(w.layout.relay(host, r.owner))
	}
	if w.carry == nil {
		w.carry = new(w.builder.Scratch(w.rank))
	}
	return *w.carry
}

// sendBack takes a round's results from the last host's relays to those of their targets' hosts.
func (w *chainWriter) sendBack(g *GroupBuilder, round []route) {
	// Hosts are counted back from the last, so that results and partial results take different links.
	l := w.layout
	mirror := func(host int) int { return around(w.last-host, len(l.hosts)) }
	own := mirror(w.host)
	var in, out []hop
	for _, r := range round {
		farthest := len(l.hosts) - 1
		if r.target != everyRank {
			farthest = mirror(l.hostOf[r.target])
		}
		between := func(from, to int) hop {
			return hop{route: r, from: []int{l.relay(mirror(from), r.owner)}, to: []int{l.relay(mirror(to), r.owner)}}
		}
		nearest := farthest - (farthest-1)%w.span
		switch {
		case farthest == 0:
		case own == 0:
			out = append(out, between(0, nearest))
		case own == nearest:
			in = append(in, between(0, own))
		case own > nearest && own <= farthest:
			in = append(in, between(own-1, own))
		}
		if own > 0 && own >= nearest && own < farthest {
			out = append(out, between(own, own+1))
		}
	}
	w.write(g, 0, in)
	w.write(g, 0, out)
}
