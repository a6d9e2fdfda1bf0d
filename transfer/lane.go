package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/fifo"
	"github.com/ibchan/ibchan/internal/transport"
)

const (
	// A lane has at most laneDepth work requests on their way, and takes no more parts once it has laneBytes.
	// That fills a 400 Gb/s link with a round trip of 80 µs, and bounds what a short request waits for.
	laneDepth = 256
	laneBytes = 4 << 20
	// A part for a NIC has at most so many runs and bytes, and one completion.
	partRuns  = 63
	partBytes = 1 << 20
)

// A lane is a queue pair to a peer, through one NIC. It has a completion queue of its own, so closing it leaves nothing behind.
type lane struct {
	number int
	nic    *nic
	cq     ib.CQ // nil unless the lane is up
	qp     ib.QP
	far    laneOffer

	sent            fifo.Queue[sentPart]
	requests, bytes int       // of sent
	since           time.Time // when sent last had a completion, or ceased to be empty
}

type sentPart struct {
	part
	requests int
}

func (l *lane) isUp() bool { return l.cq != nil }

func (l *lane) create(offer *laneOffer) error {
	cq, err := l.nic.NewCQ()
	if err != nil {
		return err
	}
	l.cq = cq
	if l.qp, err = l.nic.NewQP(cq, laneDepth); err != nil {
		return err
	}
	offer.Address, offer.MaxMessage = l.qp.Address(), l.nic.Info().MaxMessage
	if fence := l.nic.fence; fence != nil {
		offer.FenceAddr, offer.FenceKey = fence.Addr(), fence.RemoteKey()
	}
	return nil
}

func (l *lane) connect(ctx context.Context, far laneOffer) error {
	if far.MaxMessage < 1 {
		return errors.New("the peer's NIC takes no messages")
	}
	l.far = far
	l.far.MaxMessage = min(far.MaxMessage, l.nic.Info().MaxMessage)
	return l.qp.Connect(ctx, far.Address)
}

// probe makes an empty write, since connecting a queue pair of verbs sends nothing.
func (l *lane) probe(ctx context.Context) error {
	if err := transport.RoundTrip(ctx, l.qp, l.cq, ib.WorkRequest{Op: ib.Write}); err != nil {
		return fmt.Errorf("a test write failed: %w", err)
	}
	return nil
}

func (l *lane) close() {
	if l.isUp() {
		_ = l.cq.Close() // The NIC's own Close reports a device that has failed.
		l.cq, l.qp = nil, nil
	}
}

// closeLane keeps the parts that were on their way.
func (g *engine) closeLane(l *lane) {
	l.close()
	for l.sent.Len() > 0 {
		g.unsent = append(g.unsent, l.sent.Pop().part)
	}
}

func (g *engine) closeLanes() {
	for _, l := range g.lanes {
		g.closeLane(l)
	}
}

// oldestPost returns since when the slowest lane has been waiting, if any is.
func (g *engine) oldestPost() (since time.Time, busy bool) {
	for _, l := range g.lanes {
		if l.sent.Len() > 0 && (!busy || l.since.Before(since)) {
			since, busy = l.since, true
		}
	}
	return since, busy
}

// fillLanes deals parts out to the lanes that have room, so that a faster NIC gets more.
func (p *Peer) fillLanes() (moved bool) {
	for full := 0; full < len(p.lanes) && p.sends.len() > 0; {
		l := p.lanes[p.nextLane]
		p.nextLane = (p.nextLane + 1) % len(p.lanes)
		if !l.isUp() || l.requests+partRuns+1 > laneDepth || l.bytes >= laneBytes {
			full++
			continue
		}
		full, moved = 0, true
		if pt := p.sends.pop(); p.take(&pt, &p.sends, partRuns, partBytes, l.far.MaxMessage) {
			p.postPart(l, pt)
		}
	}
	return moved
}

func (p *Peer) postPart(l *lane, pt part) {
	local, remote := pt.local.keys[l.nic], &pt.remote.grant
	addr, key := local.Addr(), local.LocalKey()
	work := p.work[:0]
	for _, r := range p.runs {
		work = append(work, ib.WorkRequest{
			Op: pt.op, Length: uint32(r.n), Local: addr + uint64(r.local), LocalKey: key,
			Remote: remote.Addr + uint64(r.remote), RemoteKey: remote.Keys[l.number],
		})
	}
	if pt.op == ib.Write && l.far.FenceKey != 0 {
		work = append(work, ib.WorkRequest{Op: ib.FetchAdd, Remote: l.far.FenceAddr, RemoteKey: l.far.FenceKey})
	}
	p.work, work[len(work)-1].Signaled = work, true
	if l.sent.Len() == 0 {
		l.since = time.Now()
	}
	l.sent.Push(sentPart{pt, len(work)})
	l.requests, l.bytes = l.requests+len(work), l.bytes+pt.to-pt.from
	if err := l.qp.Post(work); err != nil {
		p.failLane(l, err)
	}
}

// poll ends the parts that have arrived. Completions come in order, and the first failure is the lane's last.
func (p *Peer) poll(l *lane) (moved bool) {
	if l.sent.Len() == 0 {
		return false
	}
	n := l.cq.Poll(p.completions[:])
	for _, c := range p.completions[:n] {
		if c.Status != ib.Success {
			p.failLane(l, c.Status)
			break
		}
		pt := l.sent.Pop()
		l.requests, l.bytes, l.since = l.requests-pt.requests, l.bytes-(pt.to-pt.from), time.Now()
		pt.endPart(nil)
	}
	return n > 0
}

// failLane sends a lane's parts again by the others. A page that arrives twice does no harm, but one that arrived after
// its request was done would. So the parts wait until the peer has closed its end of the lane.
func (p *Peer) failLane(l *lane, cause error) {
	if !l.isUp() {
		return
	}
	p.closeLane(l)
	cause = fmt.Errorf("the link through %s failed: %w", l.nic.Info().Name, cause)
	if status, ok := errors.AsType[ib.Status](cause); ok && !status.IsLinkFailure() || !slices.ContainsFunc(p.lanes, (*lane).isUp) {
		p.disconnect(cause)
		return
	}
	p.e.cfg.Logger.Warn("using the other links to a peer", "peer", p.addr, "reason", cause)
	p.dropping++
	sent := p.call(kindDropLane, le.AppendUint64(nil, uint64(l.number)))
	go func() {
		if _, err := p.await(context.Background(), sent); err != nil {
			p.disconnect(err)
			return
		}
		p.schedule(p.resend)
	}()
}

func (p *Peer) resend() {
	if p.dropping--; p.dropping > 0 {
		return
	}
	for _, pt := range p.unsent {
		p.sends.push(pt)
	}
	p.unsent = nil
}
