package proxy_test

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ibchan/ibchan/ib"
)

// A recorder is a fabric that notes what one rank asks of another fabric.
type recorder struct {
	ib.Fabric
	muted  atomic.Bool // NIC 0 withholds its completions
	armed  atomic.Bool // no poll has followed the last Arm
	onArm  atomic.Pointer[func()]
	paused sync.Mutex // holds the poller up

	mu    sync.Mutex
	qps   int
	polls int
	posts []post
}

// A post is one call of QP.Post.
type post struct {
	qp       int // in order of creation
	cq       *recordedCQ
	polls    int // that came before it
	requests []ib.WorkRequest
}

func (r *recorder) recorded() []post {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.posts)
}

func (r *recorder) Open(ctx context.Context, host ib.Member) ([]ib.NIC, error) {
	nics, err := r.Fabric.Open(ctx, host)
	for i, nic := range nics {
		if host.Rank == 0 {
			nics[i] = &recordedNIC{nic, r, i}
		}
	}
	return nics, err
}

type recordedNIC struct {
	ib.NIC
	*recorder
	index int
}

func (n *recordedNIC) NewCQ() (ib.CQ, error) {
	cq, err := n.NIC.NewCQ()
	return &recordedCQ{cq, n}, err
}

func (n *recordedNIC) NewQP(cq ib.CQ, depth int) (ib.QP, error) {
	qp, err := n.NIC.NewQP(cq.(*recordedCQ).CQ, depth)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.qps++
	return &recordedQP{qp, cq.(*recordedCQ), n.qps - 1}, err
}

type recordedCQ struct {
	ib.CQ
	nic *recordedNIC
}

func (c *recordedCQ) mute() bool { return c.nic.index == 0 && c.nic.muted.Load() }

func (c *recordedCQ) Poll(dst []ib.Completion) int {
	c.nic.mu.Lock()
	c.nic.polls++
	c.nic.mu.Unlock()
	c.nic.paused.Lock()
	defer c.nic.paused.Unlock()
	c.nic.armed.Store(false)
	if c.mute() {
		return 0
	}
	return c.CQ.Poll(dst)
}

func (c *recordedCQ) Arm(wake chan<- struct{}) {
	if hook := c.nic.onArm.Swap(nil); hook != nil {
		(*hook)()
	}
	c.nic.armed.Store(true)
	if !c.mute() {
		c.CQ.Arm(wake)
	}
}

type recordedQP struct {
	ib.QP
	cq     *recordedCQ
	number int
}

func (q *recordedQP) Post(requests []ib.WorkRequest) error {
	r := q.cq.nic.recorder
	r.mu.Lock()
	r.posts = append(r.posts, post{q.number, q.cq, r.polls, slices.Clone(requests)})
	r.mu.Unlock()
	return q.QP.Post(requests)
}

// A void is a fabric on which requests succeed at once and move nothing. It takes
// sizes that no test could allocate, and leaves only the proxy to be measured.
type void struct{ ib.Fabric }

func (v void) Open(ctx context.Context, host ib.Member) ([]ib.NIC, error) {
	nics, err := v.Fabric.Open(ctx, host)
	for i, nic := range nics {
		nics[i] = voidNIC{nic}
	}
	return nics, err
}

type voidNIC struct{ ib.NIC }

func (voidNIC) Info() ib.Info                        { return ib.Info{Name: "void", MaxMessage: math.MaxInt} }
func (voidNIC) NewCQ() (ib.CQ, error)                { return &voidQueue{}, nil }
func (voidNIC) NewQP(cq ib.CQ, _ int) (ib.QP, error) { return cq.(*voidQueue), nil }

// A voidQueue is a CQ and all of its queue pairs.
type voidQueue struct{ waiting []ib.Completion }

func (*voidQueue) Address() []byte                       { return nil }
func (*voidQueue) Connect(context.Context, []byte) error { return nil }
func (*voidQueue) Arm(chan<- struct{})                   {} // a poll follows every post
func (*voidQueue) Close() error                          { return nil }

func (v *voidQueue) Post(requests []ib.WorkRequest) error {
	for i := range requests {
		if requests[i].Signaled {
			v.waiting = append(v.waiting, ib.Completion{ID: requests[i].ID})
		}
	}
	return nil
}

func (v *voidQueue) Poll(dst []ib.Completion) int {
	n := copy(dst, v.waiting)
	v.waiting = slices.Delete(v.waiting, 0, n)
	return n
}

// A described fabric has queue pairs that describe themselves, on every NIC but the first.
type described struct {
	ib.Fabric
	text *atomic.Value
}

func (d described) Open(ctx context.Context, host ib.Member) ([]ib.NIC, error) {
	nics, err := d.Fabric.Open(ctx, host)
	for i := 1; i < len(nics); i++ {
		nics[i] = describedNIC{nics[i], d.text}
	}
	return nics, err
}

type describedNIC struct {
	ib.NIC
	text *atomic.Value
}

func (n describedNIC) NewQP(cq ib.CQ, depth int) (ib.QP, error) {
	qp, err := n.NIC.NewQP(cq, depth)
	return describedQP{qp, n.text}, err
}

type describedQP struct {
	ib.QP
	text *atomic.Value
}

func (q describedQP) String() string { return q.text.Load().(string) }
