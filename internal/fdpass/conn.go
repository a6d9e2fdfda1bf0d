package fdpass

import (
	"context"
	"errors"
	"net"
	"os"
)

// A Conn carries messages of fixed sizes between two ranks, each with or without a descriptor.
// The two ends take turns to send.
type Conn struct{ conn *net.UnixConn }

// Accept makes the server start serve for each [Dial] with key. serve owns the connection, and [Server.Close]
// does not wait for it.
func (s *Server) Accept(key uint64, serve func(Conn)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.services[key] = serve
}

// Dial connects to what the server at address accepts under key. ctx bounds only Dial.
func Dial(ctx context.Context, address string, secret []byte, key uint64) (Conn, error) {
	conn, r, f, err := request(ctx, address, secret, key)
	if err != nil {
		return Conn{}, err
	}
	_ = f.Close() // a nil file only returns an error
	if r.Status != accepted {
		return Conn{}, errors.Join(errors.New("the peer accepts no such connection"), conn.Close())
	}
	return Conn{conn}, nil
}

// Send writes a message, with f attached unless it is nil.
func (c Conn) Send(message any, f *os.File) error { return send(c.conn, message, f) }

// Receive fills in a message, and returns its descriptor, if it has one, for the caller to close.
func (c Conn) Receive(message any) (*os.File, error) { return receive(c.conn, message) }

// Close wakes a Send or a Receive. It may be repeated.
func (c Conn) Close() { _ = c.conn.Close() } // Nothing is buffered, so nothing can be lost.
