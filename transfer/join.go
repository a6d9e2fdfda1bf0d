package transfer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/stderr"
)

// probeLimit bounds the test of a queue pair. A fabric that drops packets may take minutes to say so.
const probeLimit = 10 * time.Second

// join makes a peer of conn, or closes it. Both ends take the same steps.
func (e *Endpoint) join(ctx context.Context, conn net.Conn) (*Peer, error) {
	p := newPeer(e, conn.(halfCloser))
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := p.meet(ctx)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err == nil {
		err = p.start()
	}
	if err != nil {
		p.end(err)
		p.closeLanes()
		_ = conn.Close() // The error above says more.
		return nil, err
	}
	return p, nil
}

func (p *Peer) meet(ctx context.Context) error {
	mine := hello{Addr: p.e.Addr(), Host: p.e.host}
	for _, n := range p.e.networks {
		mine.Networks = append(mine.Networks, n.name)
	}
	theirs, err := exchange(p.conn, mine)
	if err != nil {
		return err
	}
	p.addr = stderr.Printable(fmt.Sprintf("%.100s", theirs.Addr))
	if p.e.host != nil && theirs.Host != nil && p.e.host.ID != "" && p.e.host.ID == theirs.Host.ID {
		p.host = theirs.Host
	}
	refusal := fmt.Errorf("the two ends share no kind of NIC: this one has %q, and the peer %.100q", mine.Networks, theirs.Networks)
	for _, n := range p.e.networks {
		if !slices.Contains(theirs.Networks, n.name) {
			continue
		}
		p.network = n
		if refusal, err = p.link(ctx); err != nil || refusal == nil {
			return err
		}
		refusal = fmt.Errorf("%s: %w", n.name, refusal)
		p.e.cfg.Logger.Warn("not using a path", "peer", p.addr, "reason", refusal)
		p.closeLanes()
	}
	return refusal
}

// link pairs the NICs of the two ends in order, and keeps the lanes that work both ways. If none does, both ends get a refusal.
func (p *Peer) link(ctx context.Context) (refusal, _ error) {
	p.lanes = make([]*lane, len(p.network.nics))
	for i, nic := range p.network.nics {
		p.lanes[i] = &lane{number: i, nic: nic}
	}
	mine, theirs := make([]laneOffer, len(p.lanes)), make([]laneOffer, len(p.lanes))
	for _, step := range []func(context.Context, *lane) error{
		func(_ context.Context, l *lane) error { return l.create(&mine[l.number]) },
		func(ctx context.Context, l *lane) error { return l.connect(ctx, theirs[l.number]) },
		func(ctx context.Context, l *lane) error { return l.probe(ctx) },
	} {
		limited, cancel := context.WithTimeout(ctx, probeLimit)
		var steps sync.WaitGroup
		for i, l := range p.lanes {
			if mine[i].Refusal == "" && theirs[i].Refusal == "" {
				steps.Go(func() {
					if err := step(limited, l); err != nil {
						mine[i].Refusal = err.Error()
					}
				})
			}
		}
		steps.Wait()
		cancel()
		got, err := exchange(p.conn, mine)
		if err != nil {
			return nil, err
		}
		p.peerLanes = len(got)
		for i := range theirs {
			switch {
			case theirs[i].Refusal != "": // The lane has missed a step, so the peer cannot take that back.
			case i < len(got):
				theirs[i] = got[i]
			default:
				theirs[i].Refusal = "the peer has fewer NICs"
			}
		}
	}
	for i, l := range p.lanes {
		if reason := cmp.Or(mine[i].Refusal, theirs[i].Refusal); reason != "" {
			refusal = errors.New(stderr.Printable(fmt.Sprintf("%.500s", reason)))
			p.e.cfg.Logger.Info("not using a NIC", "peer", p.addr, "nic", l.nic.Info().Name, "reason", refusal)
			l.close()
		}
	}
	if slices.ContainsFunc(p.lanes, (*lane).isUp) {
		return nil, nil
	}
	return cmp.Or(refusal, ib.ErrNotConnected), nil
}

// exchange sends one end's part in a step of joining, and returns the other's. Both fit the sockets' buffers.
func exchange[T any](conn net.Conn, mine T) (theirs T, _ error) {
	body, err := json.Marshal(mine)
	if err != nil {
		return theirs, err
	}
	if _, err := conn.Write(appendMessage(nil, kindJoin, 0, body)); err != nil {
		return theirs, err
	}
	k, _, body, err := readMessage(conn)
	switch {
	case err != nil:
		return theirs, fmt.Errorf("the peer did not finish joining: %w", err)
	case k != kindJoin:
		return theirs, fmt.Errorf("the peer sent a message of kind %d while joining", k)
	}
	err = json.Unmarshal(body, &theirs)
	return theirs, err
}
