// Package fdpass passes descriptors of memory and of multicast objects between the processes of
// one host. Package nvl is its public part.
package fdpass

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/ibchan/ibchan/internal/auth"
	"github.com/ibchan/ibchan/internal/shortage"
)

const requestTimeout = 30 * time.Second

// A Server hands descriptors to processes of the same user that know its secret.
// Its methods may be called concurrently.
type Server struct {
	address string
	door    *auth.Server
	cancel  context.CancelFunc

	mu       sync.Mutex
	offers   map[uint64]Exporter // nil once closed
	services map[uint64]func(Conn)
}

// An Exporter returns a new descriptor of what is on offer, and what it stands for.
type Exporter func() (*os.File, Reply, error)

// Listen starts a server on an abstract Unix socket with a random name.
func Listen(secret []byte) (*Server, error) { return listen(secret, os.Geteuid()) }

func listen(secret []byte, uid int) (*Server, error) {
	if len(secret) == 0 {
		return nil, errors.New("nvl: a server needs a secret")
	}
	s := &Server{address: addressPrefix + rand.Text(), offers: map[uint64]Exporter{}, services: map[uint64]func(Conn){}}
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: s.address})
	if err != nil {
		return nil, fmt.Errorf("nvl: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	s.cancel = cancel
	s.door = auth.Serve(userListener{l, uid}, secret, purpose, func(conn net.Conn) {
		serve, err := s.answer(ctx, conn.(*net.UnixConn))
		if serve == nil || err != nil { // the peer reports the error
			_ = conn.Close()
			return
		}
		go serve(Conn{conn.(*net.UnixConn)})
	})
	return s, nil
}

// Address returns the address to give to [Fetch].
func (s *Server) Address() string { return s.address }

// Offer makes the server answer requests for a key by calling export. The key must not be in use.
func (s *Server) Offer(key uint64, export Exporter) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.offers == nil:
		return fmt.Errorf("nvl: the server is closed: %w", os.ErrClosed)
	case s.offers[key] != nil:
		return fmt.Errorf("nvl: key %d is already on offer", key)
	}
	s.offers[key] = export
	return nil
}

// Withdraw ends the offer under key, if there is one.
func (s *Server) Withdraw(key uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.offers, key)
}

// Close withdraws every offer and stops listening. It may be repeated.
func (s *Server) Close() error {
	if s.door == nil {
		return nil
	}
	s.cancel()
	err := s.door.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.offers = nil
	return err
}

// answer replies to a key, and returns its service if it has one.
func (s *Server) answer(ctx context.Context, conn *net.UnixConn) (serve func(Conn), _ error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer interrupt(ctx, conn)()

	var key uint64
	if err := binary.Read(conn, wire, &key); err != nil {
		return nil, err
	}
	s.mu.Lock()
	export, serve := s.offers[key], s.services[key]
	s.mu.Unlock()
	if serve != nil {
		return serve, send(conn, Reply{Status: accepted}, nil)
	}
	if export == nil {
		return nil, send(conn, Reply{Status: unknownKey}, nil)
	}
	f, r, err := export()
	if err != nil {
		shortage.Report(fmt.Errorf("sharing memory with a peer: %w", err))
		r = Reply{Status: failed}
		copy(r.Reason[:], shortage.Explain(err).Error()) // The peer's failure may reach this rank ahead of its own.
		return nil, send(conn, r, nil)
	}
	return nil, errors.Join(send(conn, r, f), f.Close())
}
