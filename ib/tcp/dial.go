package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/ibchan/ibchan/internal/shortage"
	"github.com/ibchan/ibchan/internal/sockets"
)

// A route is the far end of a link. A CQ that dials itself holds both ends of
// the connection: it posts on one, and serves the other, the mirror.
type route struct {
	peer   endpoint
	mirror bool
}

// linkTo returns the link to the peer's CQ, and dials if there is none yet. The
// CQ is locked, except while it waits.
func (c *cq) linkTo(ctx context.Context, peer address) (*link, error) {
	to := route{peer: peer.endpoint}
	if l := c.links[to]; l != nil {
		return l, nil
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if err := c.awaitDial(ctx, to.peer); err != nil {
		return nil, err
	}
	if l := c.links[to]; l != nil {
		return l, nil
	}

	done := make(chan struct{})
	c.dials[to.peer] = done
	defer close(done)
	defer delete(c.dials, to.peer)
	fd, err := c.dialUnlocked(ctx, peer, false)
	if errors.Is(err, errDuplicate) && c.links[to] == nil {
		// This end has lost that connection, and the peer has not been told.
		fd, err = c.dialUnlocked(ctx, peer, true)
	}
	if err == nil {
		return c.attach(to, fd)
	}
	if l := c.links[to]; l != nil {
		return l, nil // The peer dialled at the same time, and won.
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return nil, fmt.Errorf("no answer (behind a firewall, set %s to ports that it admits): %w", sockets.PortsVariable, context.Cause(ctx))
	} else if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return nil, err
}

// awaitDial waits until the CQ is not dialling peer. The CQ is locked, except
// while it waits.
func (c *cq) awaitDial(ctx context.Context, peer endpoint) error {
	for c.dials[peer] != nil && ctx.Err() == nil {
		done := c.dials[peer]
		c.Unlock()
		select {
		case <-done:
		case <-ctx.Done():
		}
		c.Lock()
	}
	return context.Cause(ctx)
}

var errDuplicate = errors.New("the peer still holds an earlier connection")

var dialer = net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
	avoidBBR(raw)
	return nil
}}

// dialUnlocked unlocks the CQ while it dials.
func (c *cq) dialUnlocked(ctx context.Context, peer address, replace bool) (socket, error) {
	c.Unlock()
	defer c.Lock()
	conn, err := sockets.Dialer{Secret: c.nic.secret, Purpose: purposeOf(peer.nic), TCP: dialer}.Dial(ctx, peer.listener)
	if err != nil {
		return 0, err
	}
	defer conn.Close() //nolint:errcheck // The socket lives on in its duplicate.
	defer interruptWith(ctx, conn)()
	if _, err := conn.Write(append(c.self.appendTo(peer.appendTo(nil)), flag(replace))); err != nil {
		return 0, err
	}
	var reply [1]byte
	if _, err := io.ReadFull(conn, reply[:]); err != nil {
		return 0, errors.Join(errors.New("the peer hung up"), err)
	}
	switch reply[0] {
	case accepted:
		return c.nic.duplicateSocket(conn)
	case duplicate:
		return 0, errDuplicate
	default:
		return 0, errors.New("the other end is closed")
	}
}

// accept serves a connection that has proved the secret. A failure here is the
// dialler's to report.
func (n *nic) accept(conn net.Conn) {
	defer conn.Close() //nolint:errcheck // The socket lives on in its duplicate.
	ctx, cancel := context.WithTimeout(n.alive, connectTimeout)
	defer cancel()
	defer interruptWith(ctx, conn)()
	var hello [helloSize]byte
	if _, err := io.ReadFull(conn, hello[:]); err != nil {
		return
	}
	self, peer := parseEndpoint(hello[:]), parseEndpoint(hello[endpointSize:])
	n.mu.Lock()
	c := n.cqs[self.cq]
	n.mu.Unlock()
	reply := gone
	if c != nil && c.self == self {
		// The lock is held until the reply is written, so that no frame goes ahead of it.
		c.Lock()
		defer c.Unlock()
		reply = c.admit(ctx, conn, peer, hello[helloSize-1] != 0)
	}
	_, _ = conn.Write([]byte{reply})
}

func (c *cq) admit(ctx context.Context, conn net.Conn, peer endpoint, replace bool) byte {
	// When two CQs dial each other at once, the connection dialled by the lesser endpoint wins.
	if c.self.before(peer) && c.awaitDial(ctx, peer) != nil {
		return gone
	}
	from := route{peer: peer, mirror: peer == c.self}
	if c.links[from] != nil && !replace {
		return duplicate
	}
	fd, err := c.nic.duplicateSocket(conn)
	if err == nil {
		_, err = c.attach(from, fd)
	}
	if err != nil {
		shortage.Report(fmt.Errorf("%s: accepting a peer: %w", c.nic.name(), err))
		return gone
	}
	return accepted
}

// interruptWith ends I/O on conn when ctx ends, until stop is called.
func interruptWith(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
}

var longAgo = time.Unix(1, 0)
