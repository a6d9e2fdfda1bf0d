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
func (n *network) ping(ctx context.Context, peer int) error {
	return n.pingOn(ctx, peer, n.own.nics[0], nil, pingLimit)
}

// pingOn is ping on any NIC, or tells the peer of unready, the reason why this rank has none.
func (n *network) pingOn(ctx context.Context, peer int, nic ib.NIC, unready error, limit time.Duration) (err error) {
	var held alloc.Closers
	defer func() { err = errors.Join(err, held.Close()) }()
	var (
		cq   ib.CQ
		qp   ib.QP
		mine pingOffer
	)
	if unready == nil {
		cq, qp, mine, unready = offerPing(&held, nic)
	}
	theirs, err := swap(ctx, n.ls.cfg.Mesh, peer, mine, unready)
	if err != nil {
		return err
	}
	connect := func(ctx context.Context) error {
		return connectWithin(ctx, 2*limit, func(ctx context.Context) error { return qp.Connect(ctx, theirs.QP) })
	}
	return inStep(ctx, n.ls.cfg.Mesh, peer, connect, func(ctx context.Context) error {
		bounded, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		switch err := RoundTrip(bounded, qp, cq, ib.WorkRequest{Op: ib.FetchAdd, Remote: theirs.Addr, RemoteKey: theirs.Key, Add: 1}); {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, context.DeadlineExceeded):
			return fault.New(fault.ErrTimeout, "no answer to a ping on %s in %v", describeQP(nic, qp), limit)
		default:
			return fmt.Errorf("a ping on %s: %w", describeQP(nic, qp), err)
		}
	})
}

// RoundTrip posts a request to an idle queue pair, and waits for its completion. Nobody else may be polling cq.
func RoundTrip(ctx context.Context, qp ib.QP, cq ib.CQ, request ib.WorkRequest) error {
	request.Signaled = true
	if err := qp.Post([]ib.WorkRequest{request}); err != nil {
		return err
	}
	var done [1]ib.Completion
	for backoff := new(wait.Backoff); cq.Poll(done[:]) == 0; backoff.Pause() {
		if ctx.Err() != nil {
			return fmt.Errorf("no answer: %w", context.Cause(ctx))
		}
	}
	if done[0].Status != ib.Success {
		return done[0].Status
	}
	return nil
}

// connectWithin bounds the connecting of queue pairs that may have no way between them.
func connectWithin(ctx context.Context, limit time.Duration, connect func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return connect(ctx)
}

func offerPing(held *alloc.Closers, nic ib.NIC) (cq ib.CQ, qp ib.QP, _ pingOffer, _ error) {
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

// describeQP names both ends of a queue pair if it can, and otherwise its NIC.
func describeQP(nic ib.NIC, qp ib.QP) string {
	if ends, ok := qp.(fmt.Stringer); ok {
		return ends.String()
	}
	return nic.Info().Name
}
