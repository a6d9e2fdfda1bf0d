package channel

import (
	"cmp"

	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/quick"
)

// Geometry is the shape of the channels between every two ranks. It is set at
// connect, and is the same on all ranks. A zero field asks for its default.
type Geometry struct {
	// Channels is the number of channels to each peer, up to 4096. The default
	// is 8. A GPU collective runs one block for each.
	Channels int
	// ChannelBytes is the size of a channel's ring, a multiple of 16*Depth. All
	// the rings of one peer may take up to 1 GiB. The default is 128 KiB a slot,
	// and down to 16 KiB for many ranks that map each other on one host.
	ChannelBytes int
	// Depth is the number of slots in a ring, from 2 to 1024. The default is 4.
	Depth int
	// QPsPerConnection is the number of queue pairs on each NIC that a channel
	// spreads its slots over, up to 64. The default is 1.
	QPsPerConnection int //nolint:revive // QPs is a plural, not queries per second.
	// QueueDepth is the number of operations that a sender may have outstanding
	// on a NIC, from Depth to 32768. The default is 64, or Depth if that is more.
	QueueDepth int
}

const (
	slotAlignment = 16
	maxRingBytes  = 1 << 30
)

// SlotBytes is the size of one slot.
func (g Geometry) SlotBytes() int { return quick.Div(g.ChannelBytes, max(g.Depth, 1)) }

// Resolve fills in the defaults, with slots of up to slotBytes if ChannelBytes
// is zero. Its error names the field that is invalid.
func (g Geometry) Resolve(slotBytes int) (Geometry, error) {
	g.Channels = cmp.Or(g.Channels, 8)
	g.Depth = cmp.Or(g.Depth, 4)
	roomForSlot := maxRingBytes / max(g.Channels, 1) / max(g.Depth, 1) / slotAlignment * slotAlignment
	g.ChannelBytes = cmp.Or(g.ChannelBytes, g.Depth*min(slotBytes, roomForSlot))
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
			return g, fault.New(fault.ErrInvalid, "Geometry.%s is %d; it must be from %d to %d", f.name, f.value, f.low, f.high)
		}
	}
	if g.ChannelBytes%(slotAlignment*g.Depth) != 0 {
		return g, fault.New(fault.ErrInvalid, "Geometry.ChannelBytes is %d; it must be a multiple of %d, to make %d slots aligned to %d bytes",
			g.ChannelBytes, slotAlignment*g.Depth, g.Depth, slotAlignment)
	}
	return g, nil
}
