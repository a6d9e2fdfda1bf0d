package plan

import "slices"

// Zero-copy plans reach into registered buffers. They need no barrier on entry, as
// an executor touches a peer's buffer only once that peer has made the call. Their
// waits have a group of their own, so that no tile waits for the one before.

func awaitTheirs(s *StepBuilder, peer int) { s.Wait(peer) }

func (a author) zeroCopyReduceScatter() {
	var mapped, others []int
	sources := a.inRankOrder(In(a.rank))
	for _, peer := range a.ahead() {
		if a.hosts[peer] == a.hosts[a.rank] {
			mapped, sources[peer] = append(mapped, peer), PeerIn(peer, a.rank)
		} else {
			others = append(others, peer)
		}
	}
	a.group().forPeers(others, func(s *StepBuilder, peer int) { s.Post(peer, In(peer)) })
	// A rank may not leave while its input is still being read.
	a.group().Step().Reduce(Out(0), sources...).Signal(mapped...)
	a.group().forPeers(mapped, awaitTheirs)
}

func (a author) zeroCopyAllGather() {
	g := a.group()
	for ranks := range slices.Chunk(append([]int{a.rank}, a.ahead()...), gpuWidth) {
		s := g.Step()
		for i, rank := range ranks {
			switch {
			case rank == a.rank:
				s.Copy(Out(a.rank), In(0))
			case i == 0:
				s.Put(rank, a.rank, In(0)).Signal(rank)
			default:
				s.Also(PeerOut(rank, a.rank)).Signal(rank)
			}
		}
	}
	a.group().forPeers(a.behind(), awaitTheirs)
}

func (a author) multicastAllGather() {
	a.group().Step().Multicast(a.rank, In(0)).Signal(a.ahead()...)
	a.group().forPeers(a.behind(), awaitTheirs)
}
