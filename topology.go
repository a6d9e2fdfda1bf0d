package ibchan

import (
	"slices"

	"github.com/ibchan/ibchan/internal/private"
)

// Topology is what all ranks know of where they run. It is the same on each, and
// so is fit to choose an algorithm by.
type Topology struct {
	// Hosts numbers each rank's host, from 0 in order of first appearance. Ranks
	// share one if they have the same id (see [Config.HostOf]), or map each other.
	Hosts []int
	// Mapped says that every rank reaches every other by NVL, in a job of up to 32. Between
	// GPUs, links that go through host memory do not count.
	Mapped bool
	// Multicast says that NVLS has passed its self-test, so that windows are given
	// multicast objects. Otherwise NoMulticast says why not. NVLS has run only against
	// a stand-in driver, never on an NVSwitch.
	Multicast   bool
	NoMulticast string
}

// Topology returns a copy of the communicator's.
func (c *Comm) Topology() Topology {
	t := Topology(c.links.Topology())
	t.Hosts = slices.Clone(t.Hosts)
	return t
}

// Rails returns each rank's rail, numbered from 0, if the fabric joins only the NICs of one rail. Otherwise it returns nil.
// It is the same on all ranks. A collective of your own should send between hosts only to ranks with the same number.
func (c *Comm) Rails() []int { return slices.Clone(c.links.Rails()) }

// Multiprocessors returns how many every rank can count on: those of the smallest GPU, or its part of one that ranks share.
// A kernel that waits for its peers should have no more blocks. It is the same on all ranks, and 0 on host memory.
func (c *Comm) Multiprocessors() int { return c.multiprocessors }

func (c *Comm) network() private.Network {
	return private.Network{Rails: c.links.Rails(), TCP: c.links.OnTCP(), HostsMapped: c.links.HostsMapped(), FanoutRings: c.links.FanoutRings()}
}
