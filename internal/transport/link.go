package transport

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/ibchan/ibchan/internal/endpoint"
)

// A link is a path to a peer, while it is being set up and once it works.
type link struct {
	endpoint.Link
	path Path
	// For a link through NICs, ports and peerPorts are the ids of the port sets at its ends, and peerWindows is as in the peer's offer.
	ports, peerPorts int
	peerWindows      map[int][]uint32
}

func (l *link) isMade() bool { return l.Row != nil }

// linkFirst makes the links of Connect: to the first peers that this rank can map, and to those that the network chooses.
func (ls *Links) linkFirst(ctx context.Context) error {
	var links []*link
	for _, peer := range endpoint.FirstPeers(ls.self.Rank, ls.size()) {
		links = append(links, &link{path: Path{Peer: peer}})
	}
	if ls.cfg.UseNVL && len(links) > 0 {
		ls.listen()
		if err := cmp.Or(sideBySide(links, func(l *link) error { return ls.tryNVL(ctx, l) })...); err != nil {
			return err
		}
		ls.cfg.EndPhase("nvl")
	}
	if err := ls.findHosts(ctx, links); err != nil {
		return err
	}
	if ls.cfg.NICTransport != "" && len(links) > 0 {
		remote, err := ls.chooseNetwork(ctx, slices.DeleteFunc(slices.Clone(links), (*link).isMade))
		if err != nil {
			return err
		}
		links = slices.DeleteFunc(links, func(l *link) bool { return l.path.Transport != NVL })
		links = append(links, remote...)
		ls.cfg.EndPhase("nic")
	}
	if k := ls.cfg.Kernels; k != nil {
		if err := k.Allocate(len(ls.nics())); err != nil {
			return err
		}
	}
	for _, l := range links {
		if err := ls.publish(ctx, l); err != nil {
			return err
		}
	}
	return nil
}

// sideBySide takes a step with several peers at once, since each waits for its own peer. It returns their errors.
func sideBySide[T any](peers []T, step func(T) error) []error {
	errs := make([]error, len(peers))
	var all sync.WaitGroup
	for i, peer := range peers {
		all.Go(func() { errs[i] = step(peer) })
	}
	all.Wait()
	return errs
}

// publish lets channels, kernels and windows use a link.
func (ls *Links) publish(ctx context.Context, l *link) error {
	ls.windows.mu.Lock()
	defer ls.windows.mu.Unlock()
	peer := l.path.Peer
	for w := range ls.windows.open {
		// The peer may have closed its part since. That matters only to a put.
		if err := w.attach(ctx, l); err != nil {
			ls.cfg.Logger.Debug("a window is out of reach", "peer", peer, "error", err)
		}
	}
	if k := ls.cfg.Kernels; k != nil {
		if err := k.Upload(peer, &l.Link); err != nil {
			return err
		}
	} else {
		l.Tallies = make([]endpoint.Tally, len(l.Row))
	}
	ls.links[peer] = l
	ls.self.Links[peer].Store(&l.Link)
	ls.cfg.Logger.Debug("linked", "path", l.path)
	return nil
}
