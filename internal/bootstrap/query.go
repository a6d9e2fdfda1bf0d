package bootstrap

import "time"

const (
	// queryEvery is the least time between a peer's reply and the next query.
	queryEvery = 100 * time.Millisecond
	// replyLife is how long Query goes on returning a reply.
	replyLife = time.Second
)

// A query is the state of this rank's questions to one peer. Mesh.mu guards it.
type query struct {
	pending bool
	reply   []byte
	replied time.Time
}

// Query returns what a peer's OnQuery has lately replied and when, or nil, and asks it again. It
// never waits, so call it repeatedly. It returns nil for a rank that this one has never dialled.
func (m *Mesh) Query(peer int) (reply []byte, replied time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.peers[peer]
	if p == nil || p.out == nil {
		return nil, time.Time{}
	}
	age := time.Since(p.query.replied)
	if !p.query.pending && age > queryEvery {
		p.query.pending = true
		p.out.post(frame{kind: frameQuery})
	}
	if age > replyLife {
		return nil, time.Time{}
	}
	return p.query.reply, p.query.replied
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
