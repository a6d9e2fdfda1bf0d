package ibchan

import (
	"context"
	"slices"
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

// Topology returns a copy of the communicator's.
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
