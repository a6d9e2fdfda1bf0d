package bootstrap

// Query asks a peer's OnQuery for a reply, which goes to OnReply. It never waits. It does nothing while the
// peer has yet to reply, or if this rank has never dialled it.
func (m *Mesh) Query(peer int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.peers[peer]; p != nil && p.out != nil && !p.queried {
		p.queried = true
		p.out.post(frame{kind: frameQuery})
	}
}

// Reply sends a peer that this rank has dialled a reply that it has not asked for. It arrives before this rank's goodbye.
func (m *Mesh) Reply(peer int, body []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.peers[peer]; p != nil && p.out != nil {
		p.out.post(frame{kind: frameReply, body: body})
	}
}

func (l *link) heardQuery() {
	reply := frame{kind: frameReply}
	if ask := l.mesh.cfg.OnQuery; ask != nil {
		reply.body = ask(l.peer.rank)
	}
	l.mesh.mu.Lock()
	defer l.mesh.mu.Unlock()
	l.post(reply)
}

func (l *link) heardReply(body []byte) {
	l.mesh.mu.Lock()
	l.peer.queried = false
	l.mesh.mu.Unlock()
	if tell := l.mesh.cfg.OnReply; tell != nil {
		tell(l.peer.rank, body)
	}
}
