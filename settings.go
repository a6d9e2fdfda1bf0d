package ibchan

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/env"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/transport"
)

// agree learns the roster, settles the geometry, and refuses settings on which ranks differ.
func (c *Comm) agree(ctx context.Context) (err error) {
	if c.roster, err = transport.Gather(ctx, c.mesh, transport.NewMember(c.cfg.hostID)); err != nil {
		return err
	}
	if c.placement == nil {
		c.placement = c.roster.Placement(c.Rank())
		if c.cfg.localRank != nil {
			c.placement.LocalRank = *c.cfg.localRank
		}
	}
	mapped := c.cfg.allowsNVL() && slices.Max(c.roster.Hosts(nil)) == 0
	mine := settings{Geometry: c.cfg.Geometry, Memory: c.cfg.Memory, Transport: c.cfg.Transport, Tuning: c.cfg.tuning.identity()}
	mine.MinChannels, mine.MaxChannels = c.cfg.options().MinChannels, c.cfg.options().MaxChannels
	if c.cfg.NIC != nil {
		mine.NIC = c.cfg.NIC.Name()
	}
	// A rank that lacks its memory or its tuning file says so only after the gather, since a setting that differs explains more.
	// But free memory is checked before it, as other ranks then make their rings.
	lack := cmp.Or(c.findMemory(&mine, mapped), c.cfg.tuning.check())
	all, err := transport.Gather(ctx, c.mesh, mine)
	if err != nil {
		return err
	}
	c.multiprocessors = leastMultiprocessors(all)
	defaults := defaultsFor(c.Size(), mapped, c.multiprocessors)
	for rank := range all {
		if all[rank].Geometry, err = all[rank].geometry(defaults); err != nil {
			return err
		}
		c.gpus = append(c.gpus, all[rank].GPU)
	}
	first := all[0].list()
	for rank, theirs := range all {
		for i, s := range theirs.list() {
			if s != first[i] {
				return fault.New(ErrMismatch, "%s is %s on rank 0 and %s on rank %d", s.name, first[i].value, s.value, rank)
			}
		}
	}
	g := all[0].Geometry
	c.cfg.Geometry = g
	c.self.Geometry = endpoint.Geometry{Channels: g.Channels, Depth: g.Depth, QueueDepth: g.QueueDepth, SlotBytes: g.SlotBytes()}
	return lack
}

// findMemory selects the rank's GPU and notes it in mine, or checks that the host has room for the rings.
func (c *Comm) findMemory(mine *settings, mapped bool) (err error) {
	if c.cfg.Memory == HostMemory {
		cfg := c.cfg
		if cfg.Geometry, err = mine.geometry(defaultsFor(c.Size(), mapped, 0)); err != nil {
			return err
		}
		return c.roster.CheckMemory(cfg.shape())
	}
	if err := c.selectGPU(); err != nil {
		return err
	}
	mine.GPU, mine.Multiprocessors, mine.Sharers = c.device.UUID(), c.device.Multiprocessors(), c.gpuShare.Ranks
	return nil
}

// geometry fills in the one that a rank has asked for.
func (s settings) geometry(d geometryDefaults) (Geometry, error) {
	g := s.Geometry
	g.Channels = min(max(d.channelsFor(g), s.MinChannels), cmp.Or(s.MaxChannels, math.MaxInt))
	return resolveGeometry(g, d)
}

// leastMultiprocessors returns the smallest share of a GPU that a rank has.
func leastMultiprocessors(all []settings) int {
	sharers := make(map[gpu.UUID]int)
	for _, s := range all {
		sharers[s.GPU]++
	}
	least := math.MaxInt
	for _, s := range all {
		least = min(least, s.Multiprocessors/max(s.Sharers, sharers[s.GPU]))
	}
	return least
}

// settings are what all ranks must agree on, and what their defaults depend on.
type settings struct {
	Geometry  Geometry
	Memory    Memory
	Transport Transport
	NIC       string
	Tuning    string `json:",omitzero"`

	MinChannels, MaxChannels int      `json:",omitzero"`
	GPU                      gpu.UUID `json:",omitzero"`
	// Sharers counts the ranks on the GPU, if the communicator's parent has found that out.
	Multiprocessors, Sharers int `json:",omitzero"`
}

type setting struct{ name, value string }

// list puts a field before those whose defaults depend on it, so that the one
// named is the one that was set.
func (s settings) list() []setting {
	g := s.Geometry
	return []setting{
		{"Memory", strconv.Quote(string(s.Memory))},
		{"Transport", strconv.Quote(string(s.Transport))},
		{"NIC", strconv.Quote(s.NIC)},
		{"the file in " + string(env.Tuning), strconv.Quote(cmp.Or(s.Tuning, "none"))},
		{"Geometry.Channels", strconv.Itoa(g.Channels)},
		{"Geometry.Depth", strconv.Itoa(g.Depth)},
		{"Geometry.ChannelBytes", strconv.Itoa(g.ChannelBytes)},
		{"Geometry.QPsPerConnection", strconv.Itoa(g.QPsPerConnection)},
		{"Geometry.QueueDepth", strconv.Itoa(g.QueueDepth)},
	}
}
