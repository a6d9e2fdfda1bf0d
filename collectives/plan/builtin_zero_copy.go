package plan

import "slices"

// Zero-copy plans reach into registered buffers. They need no barrier on entry, as
// an executor touches a peer's buffer only once that peer has made the call. Their
// waits have a group of their own, or lag, so that no tile waits for the one before.

func awaitTheirs(s *StepBuilder, peer int) { s.Wait(peer) }

// gatherOwn posts to the peers on other hosts what they reduce, and returns the operands
// of what this rank does, and the peers whose inputs are among them.
func (a author) gatherOwn(g *GroupBuilder) (sources []Operand, mapped []int) {
	var others []int
	sources = a.inRankOrder(In(a.rank))
	for _, peer := range a.ahead() {
		if a.hosts[peer] == a.hosts[a.rank] {
			mapped, sources[peer] = append(mapped, peer), PeerIn(peer, a.rank)
		} else {
			others = append(others, peer)
		}
	}
	g.forPeers(others, func(s *StepBuilder, peer int) { s.Post(peer, In(peer)) })
	return sources, mapped
}

func (a author) zeroCopyReduceScatter() {
	sources, mapped := a.gatherOwn(a.group())
	// A rank may not leave while its input is still being read.
	a.group().Step().Reduce(Out(0), sources...).Signal(mapped...)
	a.group().forPeers(mapped, awaitTheirs)
}

func (a author) zeroCopyAllGather() {
	a.putTo(a.group(), append([]int{a.rank}, a.ahead()...), In(0))
	a.group().forPeers(a.behind(), awaitTheirs)
}

// zeroCopyAllReduce works in place, as only the rank that has read a chunk writes it.
func (a author) zeroCopyAllReduce() {
	g := a.group()
	sources, _ := a.gatherOwn(g)
	g.Step().Reduce(Out(a.rank), sources...)
	a.putTo(g, a.ahead(), Out(a.rank))
	g.forPeers(a.behind(), func(s *StepBuilder, peer int) { awaitTheirs(s.Lag(1), peer) })
}

// putTo copies src to this rank's chunk of some ranks' outputs, and signals those that are peers.
func (a author) putTo(g *GroupBuilder, ranks []int, src Operand) {
	for batch := range slices.Chunk(ranks, gpuWidth) {
		s := g.Step()
		for i, rank := range batch {
			switch {
			case rank == a.rank:
				s.Copy(Out(a.rank), src)
			case i == 0:
				s.Put(rank, a.rank, src).Signal(rank)
			default:
				s.Also(PeerOut(rank, a.rank)).Signal(rank)
			}
		}
	}
}

func (a author) multicastAllGather() {
	a.group().Step().Multicast(a.rank, In(0)).Signal(a.ahead()...)
	a.group().forPeers(a.behind(), awaitTheirs)
}
