package bootstrap

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
)

// shedBytes is how much may stand in a link's queue ahead of a failure.
const shedBytes = 1 << 20

// A link is one connection to a peer, with a goroutine for each direction. The
// reader never waits for Recv, so news gets past any backlog. Mesh.mu guards
// the fields.
type link struct {
	mesh *Mesh
	peer *peer

	queue        []frame
	posted       sync.Cond
	welcomed     bool // both ends know the link
	sealed       bool // it takes no more frames
	ended        bool
	writing      bool // frames have left the queue, and not yet this process
	answeredPing bool // the peer has answered the liveness check
}

// newLink needs m.mu.
func (m *Mesh) newLink(p *peer, first frame) *link {
	l := &link{mesh: m, peer: p, queue: []frame{first}}
	l.posted.L = &m.mu
	if m.failure != nil {
		l.post(m.failure.frame())
	} else if !m.liveness.began.IsZero() {
		l.post(frame{kind: framePing})
	}
	m.links[l] = struct{}{}
	return l
}

// post queues a frame. It needs Mesh.mu.
func (l *link) post(f frame) {
	if !l.sealed {
		l.queue = append(l.queue, f)
		l.sealed = f.kind == frameGoodbye
		l.posted.Signal()
	}
}

// shed drops the tail of a long queue of messages, so that a failure gets out
// before Close stops waiting. It needs Mesh.mu.
func (l *link) shed() {
	ahead := 0
	l.queue = slices.DeleteFunc(l.queue, func(f frame) bool {
		ahead += cost(f.body)
		return ahead > shedBytes && (f.kind == frameMessage || f.kind == framePart)
	})
}

// run serves the link until a goodbye, an error or the end of the mesh.
func (l *link) run(conn net.Conn) {
	stop := context.AfterFunc(l.mesh.life, func() { _ = conn.Close() })
	defer stop()
	l.mesh.running.Go(func() { l.write(bufio.NewWriter(conn)) })

	r := bufio.NewReader(conn)
	for {
		f, err := readFrame(r)
		if err == nil {
			err = l.handle(f)
		}
		if err != nil || f.kind == frameGoodbye {
			_ = conn.Close() // After a goodbye, hanging up is the acknowledgement.
			l.end(err)
			if err == nil {
				l.mesh.heardGoodbye(l, f)
			}
			return
		}
	}
}

// write sends the queued frames. It leaves errors to the reader, which may yet receive a goodbye.
func (l *link) write(w *bufio.Writer) {
	for {
		f, more, ok := l.next()
		if !ok || f.writeTo(w) != nil || !more && w.Flush() != nil {
			return
		}
	}
}

func (l *link) next() (f frame, more, ok bool) {
	l.mesh.mu.Lock()
	defer l.mesh.mu.Unlock()
	for len(l.queue) == 0 {
		l.writing = false
		if l.mesh.failure != nil {
			l.mesh.changed.Broadcast()
		}
		if l.ended {
			return frame{}, false, false
		}
		l.posted.Wait()
	}
	f, l.queue[0] = l.queue[0], frame{}
	l.queue, l.writing = l.queue[1:], true
	return f, len(l.queue) > 0, true
}

func (l *link) handle(f frame) error {
	m, p := l.mesh, l.peer
	switch {
	case f.kind == frameFailure:
		m.heardFailure(parseFailure(f))
		return nil
	case f.kind == frameLeft && m.checkRank(int(f.arg)) == nil:
		m.heardGoodbye(l, f)
		return nil
	case f.kind == frameNotify:
		m.heardNotify(p.rank)
		return nil
	case f.kind == frameQuery:
		l.heardQuery()
		return nil
	case f.kind == frameReply:
		l.heardReply(f.body)
		return nil
	case f.kind == frameGoodbye && int(f.arg) == p.rank:
		return nil
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case (f.kind == frameMessage || f.kind == framePart) && l == p.in:
		return m.deliver(p, f)
	case f.kind == frameCredit && int(f.arg) <= p.sent:
		p.sent -= int(f.arg)
	case f.kind == frameBadRoute || f.kind == frameExcluded:
		return m.heardOfRound(f)
	case f.kind == frameLeftOut:
		m.regrouping.otherGroup = max(m.regrouping.otherGroup, int(f.arg))
	case f.kind == frameWelcome:
		l.welcomed = true
	case f.kind == framePing:
		l.answeredPing = true
		m.beginLivenessCheck()
	case f.kind == frameSilent && m.checkRank(int(f.arg)) == nil:
		m.noteSilent(int(f.arg))
	default:
		return f.unexpected()
	}
	m.changed.Broadcast()
	return nil
}

// end retires the link. A nil error means that the peer said goodbye.
func (l *link) end(err error) {
	m, p := l.mesh, l.peer
	m.mu.Lock()
	l.sealed, l.ended, l.queue = true, true, nil
	l.posted.Signal()
	delete(m.links, l)
	m.changed.Broadcast()
	welcomed := l.welcomed
	if err != nil && !welcomed {
		err = fmt.Errorf("rank %d cannot reach rank %d at %s: %w", m.cfg.Rank, p.rank, m.addrs[p.rank], err)
		// The peer has most likely just left or failed. Wait for that news, which makes a clearer error.
		m.waitFor(goodbyeTime, func() bool { return p.leaving || m.err() != nil })
		p.unreachable = err
		m.changed.Broadcast()
	}
	m.mu.Unlock()

	switch {
	case err == nil:
	case welcomed:
		m.heardLoss(l, err)
	case m.isNeighbour(p.rank):
		m.heardFailure(Failure{p.rank, Lost, err.Error()})
	}
}
