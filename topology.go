package ibchan

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/fault"
)

// Topology is what all ranks know of where they run. It is the same on each, and
// so is fit to choose an algorithm by.
type Topology struct {
	// Hosts numbers each rank's host, from 0 in order of first appearance. Ranks
	// share one if they have the same id (see [Config.HostOf]), or map each other.
	Hosts []int
	// Mapped says that every rank reaches every other by NVL, in a job of up to 32.
	Mapped bool
	// Multicast says that NVLS has passed its self-test, so that windows are given
	// multicast objects. Otherwise NoMulticast says why not. NVLS has run only against
	// a stand-in driver, never on an NVSwitch.
	Multicast   bool
	NoMulticast string
}

// Topology returns the communicator's.
func (c *Comm) Topology() Topology {
	t := c.topology
	t.Hosts = slices.Clone(t.Hosts)
	return t
}

// survey settles the topology, once the first peers are linked.
func (c *Comm) survey(ctx context.Context) error {
	var mine []int
	for _, p := range c.Paths() {
		if p.Transport == NVL {
			mine = append(mine, p.Peer)
		}
	}
	mapped, err := gather(ctx, c, mine)
	if err != nil {
		return err
	}
	c.endPhase("barrier")
	c.topology = Topology{
		Hosts:  c.job.hosts(mapped),
		Mapped: !slices.ContainsFunc(mapped, func(peers []int) bool { return len(peers) < c.Size()-1 }),
	}
	if err = c.settleMulticast(ctx); isRefused(err) {
		c.topology.NoMulticast = err.Error()
		c.log.Debug("not using multicast", "reason", err)
		return nil
	}
	c.topology.Multicast = err == nil
	return err
}

// Owns reports whether w is an open window of this communicator.
func (c *Comm) Owns(w *channel.Window) bool { return bridge.OwnerOf(w) == &c.wiring }

// Alloc returns n zeroed bytes of the rank's GPU for a collective's own tables.
// They are freed with the communicator, at a moment when no kernel is held up by it.
func (c *Comm) Alloc(n int) (gpu.Span, error) {
	const op = "alloc"
	if c.device == nil || n < 1 {
		return gpu.Span{}, c.invalid(op, "it takes a communicator on GPU memory and a positive size, not %d", n)
	}
	c.alive.RLock()
	defer c.alive.RUnlock()
	if c.freed {
		return gpu.Span{}, c.Err()
	}
	b, err := c.allocPrivate(&c.memory, n)
	if err == nil {
		err = b.write(0, make([]byte, n)) // A fill would wait for a free multiprocessor.
	}
	if err != nil {
		return gpu.Span{}, fault.At(op, c.Rank(), err)
	}
	return b.span, nil
}
