package ibchan

import (
	"cmp"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
)

const (
	slotAlignment = 16
	maxRingBytes  = 1 << 30
)

// geometryDefaults are those that depend on the job.
type geometryDefaults struct {
	channels, slotBytes int
	// leastSlot applies to more than the usual channels.
	leastSlot int
}

// usualDefaults serve a job that has a NIC between its ranks, which does best with large messages.
var usualDefaults = geometryDefaults{channels: 8, slotBytes: 128 << 10}

// channelsFor takes no more than the usual channels by default if their rings would be too large.
func (d geometryDefaults) channelsFor(g Geometry) int {
	if g.ChannelBytes > maxRingBytes/d.channels {
		d = usualDefaults
	}
	return cmp.Or(g.Channels, d.channels)
}

// resolveGeometry fills in the defaults, with slots of up to d.slotBytes if ChannelBytes
// is zero. Its error names the field that is invalid.
func resolveGeometry(g Geometry, d geometryDefaults) (Geometry, error) {
	g.Channels = d.channelsFor(g)
	g.Depth = cmp.Or(g.Depth, 4)
	if g.Channels > usualDefaults.channels {
		d.slotBytes = max(d.slotBytes, d.leastSlot)
	}
	largestSlot := maxRingBytes / max(g.Channels, 1) / max(g.Depth, 1) / slotAlignment * slotAlignment
	g.ChannelBytes = cmp.Or(g.ChannelBytes, g.Depth*min(d.slotBytes, largestSlot))
	g.QPsPerConnection = cmp.Or(g.QPsPerConnection, 1)
	g.QueueDepth = cmp.Or(g.QueueDepth, max(64, g.Depth))

	for _, f := range []struct {
		name             string
		value, low, high int
	}{
		{"Channels", g.Channels, 1, 4096},
		// With one slot, ranks that forward round a ring would each hold the slot
		// that the one before is waiting for.
		{"Depth", g.Depth, 2, 1024},
		{"ChannelBytes", g.ChannelBytes, slotAlignment * g.Depth, maxRingBytes / max(g.Channels, 1)},
		{"QPsPerConnection", g.QPsPerConnection, 1, 64},
		{"QueueDepth", g.QueueDepth, g.Depth, 32768},
	} {
		if f.value < f.low || f.value > f.high {
			return g, fault.New(ErrInvalid, "Geometry.%s is %d; it must be from %d to %d", f.name, f.value, f.low, f.high)
		}
	}
	if g.ChannelBytes%(slotAlignment*g.Depth) != 0 {
		return g, fault.New(ErrInvalid, "Geometry.ChannelBytes is %d; it must be a multiple of %d, to make %d slots aligned to %d bytes",
			g.ChannelBytes, slotAlignment*g.Depth, g.Depth, slotAlignment)
	}
	return g, nil
}

// mostDefaultChannels is as many blocks as fill NVLink: a multiprocessor stores about 50 GB/s.
const mostDefaultChannels = 32

// defaultsFor serves ranks that each have so many multiprocessors of a GPU, or none on host memory. mapped says
// that they may all map each other.
func defaultsFor(ranks int, mapped bool, multiprocessors int) geometryDefaults {
	if !mapped {
		return usualDefaults
	}
	// Host memory gets larger slots, since each costs a core several cache misses, and collectives use only the first channels.
	d, allSlots := usualDefaults, 4*usualDefaults.slotBytes
	if multiprocessors > 0 {
		allSlots = usualDefaults.slotBytes
		// A GPU pays a system fence for each slot, and the rings of many channels overflow its cache anyway.
		d.leastSlot = 32 << 10
		if ranks <= 4 {
			d.leastSlot *= 2 // With so few peers, the tiles of a broadcast or a reduce would take less time than their fences.
		}
		d.channels = max(min(multiprocessors, mostDefaultChannels)/d.channels, 1) * d.channels
	}
	// The rings of all peers together should fit the cache.
	for d.slotBytes > 16<<10 && d.slotBytes*(ranks-1) > allSlots {
		d.slotBytes /= 2
	}
	return d
}

// shape returns that of a link with one lane for each channel.
func (cfg *Config) shape() abi.Shape {
	g := cfg.Geometry
	s := abi.Shape{Channels: g.Channels, ChannelBytes: g.ChannelBytes, Depth: g.Depth, Lanes: 1, VCs: abi.VCs}
	if cfg.options().NoUserChannels {
		s.VCs = int(abi.VCUser)
	}
	return s
}
