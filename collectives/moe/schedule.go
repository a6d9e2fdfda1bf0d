package moe

import (
	"slices"

	"github.com/ibchan/ibchan/collectives/internal/custom"
)

// Each source rank has a relay on every host, and is its own on its own host. A dispatch goes across to
// the relays, and then within each host to the experts' ranks. A combine goes back the same way.
//
// Ranks that map each other read each other's slots in place, so a hop between them is only a signal.
//
//abigen:export
type (
	// A send is the puts [first, end) of a hop, and a signal behind them.
	send struct{ peer, first, end uint32 }
	// A put copies rows from a slot of this rank to one of the peer.
	put struct{ source, from, to uint32 }
	// A term says where a sum finds the results of some rank's experts. Ranks whose results have been added
	// already share a term. order is the first of those ranks, or -1 if the sum leaves the rank out.
	term struct {
		order int32
		place place
	}
)

// A hop is a rank's part in one stage of a call. A put has the rows of the tokens that name an expert of the
// peer, in a dispatch, or of this rank, in a combine. Across hosts, any expert of that rank's host counts.
type hop struct {
	across bool
	sends  []send
	puts   []put
	// waits lists the peers whose signals end the hop.
	waits []uint32
}

func (h *hop) send(peer int, puts ...put) {
	h.sends = append(h.sends, send{uint32(peer), uint32(len(h.puts)), uint32(len(h.puts) + len(puts))})
	h.puts = append(h.puts, puts...)
}

// A summation adds up results for the tokens of some sources. It has a term for each source and rank.
type summation struct {
	// slots has this rank's slot for each source's sums.
	sources, slots []uint32
	terms          []term
}

// A schedule is what a rank does in every call, on either kind of memory.
type schedule struct {
	// dispatch and combine have one hop in a job of one host, and otherwise two.
	dispatch, combine []hop
	// flushed lists the peers that either of those puts to.
	flushed []uint32
	// inputs says, by source, where a dispatch leaves the tokens for this rank to read.
	inputs []place
	// A rank writes its results for source s to its slot s. hostSum adds those of a host's ranks at
	// the relay, and total adds the hosts' sums in the output. One host needs only total.
	hostSum, total summation
}

// A job says where the ranks are, and which relay each source has.
type job struct {
	*custom.Layout
	// relayed has each rank's sources, in rising order.
	relayed     [][]int
	mostRelayed int
	// mapped says that the ranks of every host all map each other, and combines that there may be combines.
	mapped, combines bool
}

func newJob(l *custom.Layout) *job {
	j := &job{Layout: l, relayed: make([][]int, len(l.HostOf))}
	for source := range j.HostOf {
		for host := range j.Hosts {
			rank := j.Relay(host, source)
			j.relayed[rank] = append(j.relayed[rank], source)
			j.mostRelayed = max(j.mostRelayed, len(j.relayed[rank]))
		}
	}
	return j
}

// neighbours returns the other ranks of a rank's host.
func (j *job) neighbours(rank int) []int { return without(j.Hosts[j.HostOf[rank]], rank) }

// relays returns a source's relays on the other hosts, starting with the next host so that not all send to one at once.
func (j *job) relays(source int) (ranks []int) {
	for i := 1; i < len(j.Hosts); i++ {
		ranks = append(ranks, j.Relay((j.HostOf[source]+i)%len(j.Hosts), source))
	}
	return ranks
}

// peers returns all ranks that one exchanges anything with, in rising order.
func (j *job) peers(rank int) []int {
	peers := slices.Concat(j.neighbours(rank), j.relays(rank), without(j.relayed[rank], rank))
	slices.Sort(peers)
	return slices.Compact(peers)
}

func without(ranks []int, rank int) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(r int) bool { return r == rank })
}

// nearSlots counts those that no put touches: a combine's own results or, on one host, a dispatch's tokens.
func (j *job) nearSlots() uint32 {
	switch {
	case j.mapped && j.combines:
		return uint32(len(j.HostOf))
	case j.mapped && len(j.Hosts) == 1:
		return 1
	}
	return 0
}

// relaySlot is where a relay keeps a source's tokens in a dispatch.
func (j *job) relaySlot(relay, source int) uint32 {
	switch {
	case !j.mapped:
		return uint32(source)
	case len(j.Hosts) == 1:
		return 0
	}
	return j.nearSlots() + uint32(slices.Index(j.relayed[relay], source))
}

// sumSlot is where a relay adds up its host's results for a source. Its own sums stay near.
func (j *job) sumSlot(relay, source int) uint32 {
	if relay == source {
		return uint32(source)
	}
	return j.relaySlot(relay, source)
}

// hostSlot is where a source gets another host's sum.
func (j *job) hostSlot(host int) uint32 {
	if !j.mapped {
		return uint32(len(j.HostOf) + host)
	}
	return j.nearSlots() + uint32(j.mostRelayed+host)
}

// resultSlot is where a relay gets the results of a neighbour that it does not map.
func (j *job) resultSlot(relay, source, neighbour int) uint32 {
	ranks := j.Hosts[j.HostOf[relay]]
	return j.hostSlot(len(j.Hosts)) + uint32(slices.Index(j.relayed[relay], source)*len(ranks)+slices.Index(ranks, neighbour))
}

// farSlots returns how many the rank needs that needs the most.
func (j *job) farSlots() uint32 {
	switch {
	case j.mapped && len(j.Hosts) == 1:
		return 0
	case !j.combines:
		return j.hostSlot(0)
	}
	end := j.hostSlot(len(j.Hosts))
	for relay, sources := range j.relayed {
		if !j.mapped {
			end = max(end, j.resultSlot(relay, slices.Max(sources), slices.Max(j.Hosts[j.HostOf[relay]]))+1)
		}
	}
	return end - j.nearSlots()
}

func (j *job) schedule(rank int) schedule {
	s := schedule{
		dispatch: []hop{j.dispatchWithin(rank)}, combine: []hop{j.combineWithin(rank)},
		inputs: make([]place, len(j.HostOf)), total: j.hostSum(rank),
	}
	for source := range s.inputs {
		holder := rank
		if j.mapped {
			holder = j.Relay(j.HostOf[rank], source)
		}
		s.inputs[source] = place{uint32(holder), j.relaySlot(holder, source)}
	}
	for _, peer := range j.peers(rank) {
		if !j.mapped || j.HostOf[peer] != j.HostOf[rank] {
			s.flushed = append(s.flushed, uint32(peer))
		}
	}
	if len(j.Hosts) > 1 {
		s.dispatch, s.combine = []hop{j.dispatchAcross(rank), s.dispatch[0]}, append(s.combine, j.combineAcross(rank))
		s.hostSum, s.total = s.total, j.sumOfHosts(rank)
	}
	return s
}

func (j *job) dispatchAcross(rank int) hop {
	h := hop{across: true, waits: words(without(j.relayed[rank], rank))}
	for _, relay := range j.relays(rank) {
		h.send(relay, put{uint32(rank), j.relaySlot(rank, rank), j.relaySlot(relay, rank)})
	}
	return h
}

func (j *job) dispatchWithin(rank int) hop {
	return j.within(rank, func(peer int) (puts []put) {
		for _, source := range j.relayed[rank] {
			puts = append(puts, put{uint32(source), j.relaySlot(rank, source), j.relaySlot(peer, source)})
		}
		return puts
	})
}

func (j *job) combineWithin(rank int) hop {
	return j.within(rank, func(relay int) (puts []put) {
		for _, source := range j.relayed[relay] {
			puts = append(puts, put{uint32(source), uint32(source), j.resultSlot(relay, source, rank)})
		}
		return puts
	})
}

// within returns a hop among the ranks of a host. unmapped returns the puts for a peer that cannot read in place.
func (j *job) within(rank int, unmapped func(peer int) []put) hop {
	h := hop{waits: words(j.neighbours(rank))}
	for _, peer := range j.neighbours(rank) {
		if j.mapped {
			h.send(peer)
		} else {
			h.send(peer, unmapped(peer)...)
		}
	}
	return h
}

func (j *job) combineAcross(rank int) hop {
	h := hop{across: true, waits: words(j.relays(rank))}
	for _, source := range without(j.relayed[rank], rank) {
		h.send(source, put{uint32(source), j.sumSlot(rank, source), j.hostSlot(j.HostOf[rank])})
	}
	return h
}

func (j *job) hostSum(relay int) summation {
	s := summation{sources: words(j.relayed[relay])}
	for _, source := range j.relayed[relay] {
		s.slots = append(s.slots, j.sumSlot(relay, source))
		for rank, host := range j.HostOf {
			t := term{int32(rank), place{uint32(rank), uint32(source)}}
			if host != j.HostOf[relay] {
				t = term{order: -1}
			} else if !j.mapped && rank != relay {
				t.place = place{uint32(relay), j.resultSlot(relay, source, rank)}
			}
			s.terms = append(s.terms, t)
		}
	}
	return s
}

func (j *job) sumOfHosts(source int) summation {
	s := summation{sources: []uint32{uint32(source)}}
	for _, host := range j.HostOf {
		slot := j.hostSlot(host)
		if host == j.HostOf[source] {
			slot = j.sumSlot(source, source)
		}
		s.terms = append(s.terms, term{int32(j.Hosts[host][0]), place{uint32(source), slot}})
	}
	return s
}

func words(numbers []int) []uint32 {
	w := make([]uint32, len(numbers))
	for i, n := range numbers {
		w[i] = uint32(n)
	}
	return w
}
