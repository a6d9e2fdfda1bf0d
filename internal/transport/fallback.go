package transport

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/stderr"
)

// startFallback opens a NIC for the pairs that the job's network cannot join, and makes those of links that it has failed to.
// The NIC is opened before any pair needs it, so that every window has a key for it.
func (ls *Links) startFallback(ctx context.Context, fabric ib.Fabric, links []*link) error {
	n := ls.newNetwork([]ib.Fabric{fabric}, nil)
	n.own.id, ls.fallback = fallbackPorts, n
	err := n.open(ctx)
	if err == nil {
		err = n.start(1, ls.cfg.Placement.LocalRanks)
	}
	if err != nil {
		return fmt.Errorf("%s, for pairs that %s cannot join: %w", fabric.Name(), ls.network.fabric.Name(), err)
	}
	failed := slices.DeleteFunc(slices.Clone(links), (*link).isMade)
	return cmp.Or(sideBySide(failed, func(l *link) error { return ls.fallBack(ctx, l, ls.network.obstacle(l.path.Peer)) })...)
}

// linkByNIC fills in l through the job's network, or else through the fallback.
func (ls *Links) linkByNIC(ctx context.Context, l *link) error {
	n := ls.network
	unready := n.obstacle(l.path.Peer)
	if unready == nil {
		unready = n.reserve(&n.own, 1)
	}
	err := n.link(ctx, l, unready)
	if ls.fallback == nil || !isRefused(err) {
		return err
	}
	return ls.fallBack(ctx, l, err)
}

// fallBack fills in l through the fallback, and says why.
func (ls *Links) fallBack(ctx context.Context, l *link, reason error) error {
	peer, better, worse := l.path.Peer, ls.network.fabric.Name(), ls.fallback.fabric.Name()
	if err := ls.fallback.link(ctx, l, ls.fallback.reserve(&ls.fallback.own, 1)); err != nil {
		return fmt.Errorf("%s: %s; %s: %w", better, reason.Error(), worse, err)
	}
	l.path.Refused = append(l.path.Refused, ib.Refusal{What: better, Reason: reason.Error()})
	ls.cfg.Logger.Warn("a pair falls back on another NIC", "peer", peer, "nic", worse, "reason", reason)
	if ls.self.Rank < peer && len(ls.cfg.Sysfs.Ports()) > 0 && !ls.cfg.WarnedOfTCP.Swap(true) {
		stderr.Printf("rank %d has RDMA ports, but reaches rank %d by %s, which is much slower: %v", ls.self.Rank, peer, worse, reason)
	}
	return nil
}
