package transfer

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/wait"
)

const (
	// spinFor is how long a peer's goroutine polls for a completion before it parks.
	spinFor = 50 * time.Microsecond
	// A stream cannot wake it, so it polls one for spinForGPU, and then looks once in streamPoll.
	spinForGPU = 2 * time.Millisecond
	streamPoll = 100 * time.Microsecond
)

// An engine moves the requests of one peer, on a goroutine that parks whenever it has nothing to do.
// Requests take turns, a part at a time, so that a short one waits only for what is already on its way.
type engine struct {
	wake  chan struct{}
	stale atomic.Bool // a waiting request may have been cancelled

	postMu sync.Mutex
	posted []*Request
	tasks  []func()
	over   bool

	lanes      []*lane
	prepareGPU func() error // opens the launches, once
	peerLanes  int          // how many NICs the peer has

	// The rest belongs to the goroutine.
	copies, gpuCopies, sends queue  // for the CPU, the GPU and the NICs
	early                    []part // that wait for a stream
	unsent                   []part // that a failed lane had on their way
	dropping                 int    // failed lanes that the peer has yet to close
	nextLane                 int
	runs                     []run
	launches                 [2]launch
	scratch
}

// post reports false if the goroutine has ended.
func (g *engine) post(q *Request) bool {
	g.postMu.Lock()
	defer g.postMu.Unlock()
	if !g.over {
		g.posted = append(g.posted, q)
		signal(g.wake)
	}
	return !g.over
}

// schedule has the goroutine run a task, unless it ends first.
func (g *engine) schedule(task func()) {
	g.postMu.Lock()
	defer g.postMu.Unlock()
	g.tasks = append(g.tasks, task)
	signal(g.wake)
}

// review has the goroutine end the waiting requests that have been cancelled.
func (g *engine) review() {
	g.stale.Store(true)
	signal(g.wake)
}

func (p *Peer) run() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for active := time.Now(); p.alive.Err() == nil; {
		moved := p.pass()
		now := time.Now()
		oldest, busy := p.oldestPost()
		awaitsGPU := len(p.early)+p.launches[0].runs+p.launches[1].runs > 0
		switch {
		case busy && now.Sub(oldest) > p.e.cfg.Timeout:
			p.timeOut()
		case moved:
			active = now
		case busy && now.Sub(active) < spinFor, awaitsGPU && now.Sub(active) < spinForGPU:
			wait.Yield()
		default:
			timer.Stop()
			if awaitsGPU {
				timer.Reset(streamPoll)
			} else if busy {
				timer.Reset(p.e.cfg.Timeout - now.Sub(oldest))
			}
			p.park(timer.C)
		}
	}
	p.shutDown()
}

func (p *Peer) park(timer <-chan time.Time) {
	for _, l := range p.lanes {
		if l.isUp() {
			l.cq.Arm(p.wake)
		}
	}
	select {
	case <-p.wake:
	case <-timer:
	case <-p.alive.Done():
	}
}

// pass reports whether it got anything done.
func (p *Peer) pass() (moved bool) {
	moved = p.takePosts()
	if p.stale.Swap(false) {
		p.dropWaiting(nil)
	}
	p.early = slices.DeleteFunc(p.early, p.admit)
	if p.copies.len() > 0 {
		p.copyPart(p.copies.pop())
		moved = true
	}
	for i := range p.launches {
		moved = p.copyOnGPU(&p.launches[i]) || moved
	}
	moved = p.fillLanes() || moved
	for _, l := range p.lanes {
		moved = p.poll(l) || moved
	}
	return moved
}

func (p *Peer) takePosts() (took bool) {
	p.postMu.Lock()
	took = len(p.posted) > 0
	for _, q := range p.posted {
		p.early = append(p.early, part{q, 0, q.bytes()})
	}
	p.posted = slices.Delete(p.posted, 0, len(p.posted))
	tasks := p.tasks
	p.tasks = nil
	p.postMu.Unlock()
	for _, task := range tasks {
		task()
	}
	return took
}

// admit queues a new request, and reports false if that has to wait for a stream.
func (p *Peer) admit(pt part) bool {
	ready, err := true, error(nil)
	if pt.after != nil {
		ready, err = pt.after.Done()
	}
	switch {
	case err != nil || pt.stopped() || ready && pt.to == 0:
		pt.endPart(err)
	case !ready:
		return false
	case !pt.remote.serves(pt.local):
		p.sends.push(pt)
	case pt.remote.grant.OnGPU && pt.local.onGPU():
		p.gpuCopies.push(pt)
	default:
		p.copies.push(pt)
	}
	return true
}

func (p *Peer) dropWaiting(cause error) {
	p.copies.drop(cause)
	p.gpuCopies.drop(cause)
	p.sends.drop(cause)
}

// take cuts the front off a part, as p.runs, and queues the rest behind the other requests. It reports false, having
// ended the part, if the request has stopped.
func (p *Peer) take(pt *part, rest *queue, runs, bytes, longest int) bool {
	if pt.stopped() {
		pt.endPart(nil)
		return false
	}
	p.runs = slices.Grow(p.runs[:0], runs)
	cut, end, err := pt.appendRuns(p.runs[:0:runs], pt.from, pt.from+min(pt.to-pt.from, bytes), longest)
	if err != nil {
		pt.endPart(err)
		return false
	}
	if end < pt.to {
		pt.parts++
		rest.push(part{pt.Request, end, pt.to})
	}
	p.runs, pt.to = p.runs[:len(cut)], end
	return true
}

// shutDown closes the lanes first, so that no NIC touches the memory of a request that is done.
func (p *Peer) shutDown() {
	cause := context.Cause(p.alive)
	p.closeLanes()
	p.postMu.Lock()
	p.over, p.tasks = true, nil
	p.postMu.Unlock()
	p.takePosts()
	for _, pt := range slices.Concat(p.early, p.unsent) {
		pt.endPart(cause)
	}
	p.early, p.unsent = nil, nil
	p.finishLaunches()
	p.dropWaiting(cause)

	p.mu.Lock()
	remotes := slices.Collect(maps.Values(p.remotes))
	p.mu.Unlock()
	for _, r := range remotes {
		r.shut(cause)
	}
	for _, r := range remotes {
		<-r.freed
	}
	for i := range p.launches {
		p.launches[i].close()
	}
	p.closeWrite()
	close(p.stopped)
}
