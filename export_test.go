package ibchan

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/transport"
)

// ChangeLinks edits the transport's inputs for every rank that connects until the test ends.
func ChangeLinks(t *testing.T, change func(*transport.Config)) {
	connect := connectLinks
	t.Cleanup(func() { connectLinks = connect })
	connectLinks = func(links *transport.Links, ctx context.Context, cfg transport.Config) error {
		change(&cfg)
		return connect(links, ctx, cfg)
	}
}

// FailLinks puts fail in place of the last step of Connect until the test ends.
func FailLinks(t *testing.T, fail func(context.Context) error) {
	connect := connectLinks
	t.Cleanup(func() { connectLinks = connect })
	connectLinks = func(_ *transport.Links, ctx context.Context, _ transport.Config) error { return fail(ctx) }
}

// AwaitSilence is what the control links call when the one to peer is down.
func (c *Comm) AwaitSilence(ctx context.Context, peer int) error {
	return c.links.AwaitSilence(ctx, peer)
}

// Secret returns that of the communicator's links.
func (c *Comm) Secret() string { return string(c.mesh.Secret()) }

// Flushes counts how often the proxies have flushed the NIC's writes to the GPU.
func (c *Comm) Flushes() uint64 {
	n := c.self.Pool.Stats().Flushes
	for _, p := range c.Paths() {
		if p.Transport == IBGDA {
			for _, column := range c.self.Links[p.Peer].Load().Row {
				n += atomic.LoadUint64(&abi.At[abi.QueueHead](column[0].Queue).Flushed)
			}
		}
	}
	return n
}

// SlotFree reads the SLOT_FREE counter of the collectives' channel 0 to the only peer.
func (c *Comm) SlotFree() (uint64, error) {
	path := c.Paths()[0]
	addr := c.self.Links[path.Peer].Load().Row[0][abi.VCCollective].Counter
	device := c.device
	if path.Rings == HostMemory {
		device = nil
	}
	return alloc.BlockAt(device, addr, 8).ReadWord(0)
}

func ResolveGeometry(g Geometry) (Geometry, error) { return resolveGeometry(g, usualDefaults) }

// MappedGeometry is that of ranks on one host, which are on the GPUs that gpus number. Those have 132 multiprocessors.
func MappedGeometry(asked Geometry, gpus ...byte) (Geometry, error) {
	var all []settings
	for _, number := range gpus {
		all = append(all, settings{Geometry: asked, GPU: [16]byte{number}, Multiprocessors: 132})
	}
	return all[0].geometry(defaultsFor(len(all), true, leastMultiprocessors(all)))
}
