package plan

// In direct plans one group sends while another receives.

func sendTheirs(s *StepBuilder, peer int) { s.Send(peer, In(peer)) }
func recvTheirs(s *StepBuilder, peer int) { s.Recv(Out(peer), peer) }

// inRankOrder lists every peer's slot, with own at this rank's position.
func (a author) inRankOrder(own Operand) []Operand {
	sources := make([]Operand, a.size)
	for rank := range sources {
		sources[rank] = Peer(rank)
	}
	sources[a.rank] = own
	return sources
}

func (a author) directReduceScatter() {
	a.group().forPeers(a.ahead(), sendTheirs)
	a.group().Step().Reduce(Out(0), a.inRankOrder(In(a.rank))...)
}

func (a author) directAllGather() {
	a.group().keepAndSend(a.rank, In(0), a.ahead()...)
	a.group().forPeers(a.behind(), recvTheirs)
}

func (a author) oneShot() {
	send := a.group()
	send.fanOut(In(0), slotsOf(a.ahead()...))
	// In place, the result replaces what is being sent.
	a.group().Step().Reduce(Out(0), a.inRankOrder(In(0))...).afterAll(send)
}

// twoShot needs no After to work in place: a chunk's result cannot come back before
// this rank's share in it has left.
func (a author) twoShot() {
	send, recv := a.group(), a.group()
	send.forPeers(a.ahead(), sendTheirs)
	reduced := recv.Step().Reduce(Out(a.rank), a.inRankOrder(In(a.rank))...)
	for _, s := range send.fanOut(Out(a.rank), slotsOf(a.ahead()...)) {
		s.After(reduced).Lag(1)
	}
	recv.forPeers(a.behind(), func(s *StepBuilder, peer int) { recvTheirs(s.Lag(1), peer) })
}

// shareAmongNonRoots gives each rank but the root a chunk, so that no link carries more than one buffer. It returns the
// peers that have one, and a function that tells which.
func (a author) shareAmongNonRoots() (owners []int, chunkOf func(rank int) int) {
	if a.size > 2 {
		a.builder.header.Chunks = a.size - 1
	}
	return without(a.ahead(), a.root), func(rank int) int { return around(rank-a.root, a.size) - 1 }
}

func (a author) twoShotBroadcast() {
	owners, chunkOf := a.shareAmongNonRoots()
	switch {
	case a.size == 1:
		a.group().Step().Copy(Out(0), In(0))
	case a.rank == a.root:
		a.group().forPeers(owners, func(s *StepBuilder, peer int) { s.Copy(Out(chunkOf(peer)), In(chunkOf(peer))).Also(Peer(peer)) })
	default:
		a.group().keepAndSend(chunkOf(a.rank), Peer(a.root), owners...)
		a.group().forPeers(owners, func(s *StepBuilder, peer int) { s.Recv(Out(chunkOf(peer)), peer) })
	}
}

// twoShotReduce works in place as twoShot does.
func (a author) twoShotReduce() {
	owners, chunkOf := a.shareAmongNonRoots()
	a.group().forPeers(owners, func(s *StepBuilder, peer int) { s.Send(peer, In(chunkOf(peer))) })
	switch {
	case a.size == 1:
		a.directReduce()
	case a.rank == a.root:
		a.group().forPeers(owners, func(s *StepBuilder, peer int) { s.Recv(Out(chunkOf(peer)), peer) })
	default:
		a.group().Step().Reduce(Peer(a.root), a.inRankOrder(In(chunkOf(a.rank)))...)
	}
}

func (a author) directAllToAll() {
	send, recv := a.group(), a.group()
	send.forPeers(a.ahead(), sendTheirs)
	recv.Step().Copy(Out(a.rank), In(a.rank)) // while the first slots are on their way
	recv.forPeers(a.behind(), recvTheirs)
	// In place, what comes replaces what is being sent.
	if a.size > 1 {
		recv.steps[1].afterAll(send)
	}
}

func (a author) directReduce() {
	if a.rank != a.root {
		a.group().Step().Send(a.root, In(0))
		return
	}
	a.group().Step().Reduce(Out(0), a.inRankOrder(In(0))...)
}

func (a author) directGather() {
	g := a.group()
	if a.rank != a.root {
		g.Step().Send(a.root, In(0))
		return
	}
	g.Step().Copy(Out(a.rank), In(0))
	g.forPeers(a.ahead(), recvTheirs)
}

func (a author) directScatter() {
	g := a.group()
	if a.rank != a.root {
		g.Step().Recv(Out(0), a.root)
		return
	}
	g.forPeers(a.ahead(), sendTheirs)
	g.Step().Copy(Out(0), In(a.rank))
}

func (a author) directBarrier() { a.group().Barrier(0) }
