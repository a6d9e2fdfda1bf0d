package transport

import (
	"context"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/nvl"
)

// A rank's fanout rings, one for each channel, lie in its own GPU's memory, and all its peers map them. A kernel stores a
// tile that goes to several peers there once, and they load it. That spares the sender all stores but one, which
// are what limits a multiprocessor.

// FanoutRings returns where each rank's fanout rings are mapped. It is nil on all ranks or on none.
func (ls *Links) FanoutRings() []uint64 { return ls.fanoutRings }

// mapFanoutRings is a collective call. The ranks must pass a barrier before any of them withdraws its offer.
func (ls *Links) mapFanoutRings(ctx context.Context) error {
	if ls.cfg.Device == nil || ls.size() < 3 || ls.size() > abi.LLRanks || !ls.topology.Mapped || ls.gpuPaths.job.MNNVL {
		return nil
	}
	n, addrs, fast := ls.cfg.Shape.Channels*ls.cfg.Shape.ChannelBytes, make([]uint64, ls.size()), ls.loadsFromPeersAreFast()
	if fast {
		own, err := nvl.Alloc(n, ls.cfg.Device)
		if err == nil {
			addrs[ls.self.Rank], err = ls.keep(ls.cfg.Memory, own)
		}
		if err == nil {
			err = ls.server.Offer(fanoutKey, own)
		}
		if err != nil {
			return fmt.Errorf("make the fanout rings: %w", err)
		}
	}
	if all, err := Gather(ctx, ls.cfg.Mesh, fast); err != nil || slices.Contains(all, false) {
		return err
	}
	for _, path := range ls.Paths() {
		theirs, err := ls.mapPeer(ctx, path.Peer, fanoutKey, n, ls.cfg.Device)
		if err == nil {
			addrs[path.Peer], err = ls.keep(ls.cfg.Memory, theirs)
		}
		if err != nil {
			return fmt.Errorf("map the fanout rings of rank %d: %w", path.Peer, err)
		}
	}
	ls.fanoutRings = addrs
	return nil
}

// loadsFromPeersAreFast reports false if a GPU is hidden, or only PCIe reaches it. There, loads are far slower than stores.
func (ls *Links) loadsFromPeersAreFast() bool {
	own := ls.cfg.Device
	for rank := range ls.size() {
		theirs := ls.visibleGPU(rank)
		if theirs == nil || theirs != own && !(*cuda.Device)(own).MayHaveNVLink((*cuda.Device)(theirs)) {
			return false
		}
	}
	return true
}
