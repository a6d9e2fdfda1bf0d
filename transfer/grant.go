package transfer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
)

// This file has the owner's side of opening a region. The owner knows who holds each, so that closing it
// fails only the requests for it. A NIC that met a stale key would fail all that share its queue pair.

// maxGrants bounds the regions that one peer can have open.
const maxGrants = 1 << 20

// A holder is a peer's [Remote].
type holder struct {
	peer   *Peer
	handle uint64
}

func (p *Peer) grant(id, handle uint64, t token) error {
	p.e.mu.Lock()
	defer p.e.mu.Unlock()
	r := p.e.regions[t]
	switch {
	case p.grants[handle] != nil || len(p.grants) == maxGrants:
		return fmt.Errorf("it has opened a handle twice, or over %d regions", maxGrants)
	case r == nil || r.closing || r.access == 0:
		p.answer(kindNoRegion, id, nil)
		return nil
	}
	g := grant{Addr: r.addr(), Len: r.Len(), Access: r.access, OnGPU: r.onGPU()}
	for _, nic := range p.network.nics {
		g.Keys = append(g.Keys, r.keys[nic].RemoteKey())
	}
	if r.onGPU() {
		g.GPU = r.span.Device.UUID()
	}
	if p.host != nil {
		g.Export = r.export
	}
	body, err := json.Marshal(g)
	if err != nil {
		return err
	}
	p.grants[handle], r.holders[holder{p, handle}] = r, struct{}{}
	p.answer(kindDone, id, body)
	return nil
}

func (e *Endpoint) ungrant(p *Peer, handle uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if r := p.grants[handle]; r != nil {
		delete(p.grants, handle)
		delete(r.holders, holder{p, handle})
	}
}

// forget drops a peer whose link has closed. One that may still be copying stays among its regions' holders.
func (e *Endpoint) forget(p *Peer) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.peers, p)
	for handle, r := range p.grants {
		if p.quiet || p.host == nil {
			delete(r.holders, holder{p, handle})
		}
	}
}

// revoke has all requests for the region end, and returns an error if a peer may still touch it.
func (r *Region) revoke() error {
	r.e.mu.Lock()
	r.closing = true
	holders := slices.Collect(maps.Keys(r.holders))
	if !r.users.Released() {
		for p := range r.e.peers {
			p.review()
		}
	}
	r.e.mu.Unlock()
	errs := make([]error, len(holders))
	var revoking sync.WaitGroup
	for i, h := range holders {
		revoking.Go(func() { errs[i] = h.revoke() })
	}
	revoking.Wait()
	return errors.Join(errs...)
}

func (h holder) revoke() error {
	p := h.peer
	defer p.e.ungrant(p, h.handle)
	limit := p.e.cfg.Timeout
	if p.host == nil {
		limit = min(limit, linger) // The NICs will refuse a peer that is late.
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	if _, err := p.await(ctx, p.call(kindRevoke, le.AppendUint64(nil, h.handle))); err == nil {
		return nil
	}
	return p.awaitQuiet(ctx)
}

// awaitQuiet waits until a peer that may copy without a NIC is known to have stopped.
func (p *Peer) awaitQuiet(ctx context.Context) error {
	if p.host == nil {
		return nil
	}
	select {
	case <-p.gone:
		if p.quiet {
			return nil
		}
	case <-ctx.Done():
	}
	return fmt.Errorf("peer %s, process %d on this host, has not answered and may still touch the memory: %w", p.addr, p.host.Process.PID, os.ErrDeadlineExceeded)
}
