package nvl

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ibchan/ibchan/gpu"
)

// OfferMulticast is [Server.Offer] for a multicast object.
func (s *Server) OfferMulticast(key uint64, m *gpu.Multicast) error {
	if m == nil {
		return errors.New("nvl: there is no multicast object to offer")
	}
	return s.offer(key, func() (*os.File, reply, error) {
		f, err := m.Export()
		return f, reply{Status: statusMulticast, Size: int64(m.Team().Bytes)}, err
	})
}

// OpenMulticast is [Map] for a multicast object that was made for team.
func OpenMulticast(ctx context.Context, address string, secret []byte, key uint64, device *gpu.Device, team gpu.Team) (*gpu.Multicast, error) {
	r, f, err := fetch(ctx, address, secret, key)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }() // the object needs no descriptor

	switch err := r.check(key, f); {
	case err != nil:
		return nil, err
	case r.Status != statusMulticast:
		return nil, errors.New("the peer offers memory, but this rank asked for a multicast object")
	case r.Size != int64(team.Bytes):
		return nil, fmt.Errorf("the peer's multicast object has %d bytes, not %d", r.Size, team.Bytes)
	}
	return device.ImportMulticast(f, team)
}

// Bind is [gpu.Multicast.Bind] for a segment from [Alloc].
func (s *Segment) Bind(m *gpu.Multicast) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.owned || s.device == nil || m == nil {
		return errors.New("nvl: binding takes a multicast object, and open GPU memory from Alloc")
	}
	return m.Bind(s.device)
}
