package transport

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/wait"
)

// pingLimit lets a NIC with the default timeout send a lost packet twice more.
const pingLimit = 10 * time.Second

// A pingOffer names a queue pair, and a word that the peer adds to.
type pingOffer struct {
	QP   []byte
	Addr uint64
	Key  ib.Key
}

// ping makes a round trip each way on the first NIC, with one queue pair and no rings. Both ends get the same answer.
func (n *network) ping(ctx context.Context, peer int) (err error) {
	var held alloc.Closers
	defer func() { err = errors.Join(err, held.Close()) }()
	cq, qp, mine, err := n.offerPing(&held)
	theirs, err := swap(ctx, n.ls.cfg.Mesh, peer, mine, err)
	if err != nil {
		return err
	}
	connect := func(ctx context.Context) error { return qp.Connect(ctx, theirs.QP) }
	return inStep(ctx, n.ls.cfg.Mesh, peer, connect, func(ctx context.Context) error {
		if err := qp.Post([]ib.WorkRequest{{Op: ib.FetchAdd, Remote: theirs.Addr, RemoteKey: theirs.Key, Add: 1, Signaled: true}}); err != nil {
			return err
		}
		done := make([]ib.Completion, 1)
		switch ended := wait.Until(pingLimit, func() bool { return ctx.Err() != nil || cq.Poll(done) > 0 }); {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !ended:
			return fault.New(fault.ErrTimeout, "no answer to a ping on %s in %v", n.describe(qp), pingLimit)
		case done[0].Status != ib.Success:
			return fmt.Errorf("a ping on %s: %w", n.describe(qp), done[0].Status)
		}
		return nil
	})
}

func (n *network) offerPing(held *alloc.Closers) (cq ib.CQ, qp ib.QP, _ pingOffer, _ error) {
	nic := n.own.nics[0]
	word, err := alloc.Shared(held, nil, 8)
	if err != nil {
		return nil, nil, pingOffer{}, err
	}
	region, err := nic.Register(word.ForNIC(), ib.RemoteAtomic)
	if err != nil {
		return nil, nil, pingOffer{}, err
	}
	held.Add(region)
	if cq, err = nic.NewCQ(); err != nil {
		return nil, nil, pingOffer{}, err
	}
	held.Add(cq)
	if qp, err = nic.NewQP(cq, 1); err != nil {
		return nil, nil, pingOffer{}, err
	}
	return cq, qp, pingOffer{qp.Address(), region.Addr(), region.RemoteKey()}, nil
}

// describe names both ends of a queue pair on the first NIC if it can, and otherwise that NIC.
func (n *network) describe(qp ib.QP) string {
	if ends, ok := qp.(fmt.Stringer); ok {
		return ends.String()
	}
	return n.own.nics[0].Info().Name
}
