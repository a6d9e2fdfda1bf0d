package channel

import "github.com/ibchan/ibchan/internal/quick"

// Geometry is the shape of the channels between every two ranks. It is set at
// connect, and is the same on all ranks. A zero field asks for its default.
type Geometry struct {
	// Channels is the number of channels to each peer, up to 4096. A GPU collective runs up to one
	// block for each. The default is 8, and up to 32 for the GPUs of one host.
	Channels int
	// ChannelBytes is the size of a channel's ring, a multiple of 16*Depth. Times
	// Channels it may be up to 1 GiB, and a channel has three such rings. The default is 128 KiB a slot,
	// and down to 32 KiB on GPUs, or 16 KiB on host memory, for many ranks that map each other on one host.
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

// SlotBytes is the size of one slot.
func (g Geometry) SlotBytes() int { return quick.Div(g.ChannelBytes, max(g.Depth, 1)) }
