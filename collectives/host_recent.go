package collectives

import (
	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
)

// A recentCall is the last built-in call on host memory. It spares one like it the choice of a kernel and the making
// of a fingerprint, which would take a fifth of a short call's time.
type recentCall struct {
	key       recentKey
	algorithm Algorithm
	kernel    *kernel
	// These are set for hostLLKernel.
	description channel.Call
	fingerprint abi.Fingerprint
}

// A recentKey is all that the rest of a recentCall depends on.
type recentKey struct {
	entry         *entry
	shard, root   int
	dst, src      *channel.Window
	typ           ibchan.DataType
	op            Op
	algorithm     Algorithm
	deterministic bool
}

// chooseOrRecall is choose for a call that holds g.running.
func (g *Group) chooseOrRecall(c *call) error {
	if g.host == nil {
		return g.choose(c)
	}
	dst, _ := c.dst.Window()
	src, _ := c.src.Window()
	r, key := &g.host.recent, recentKey{c.entry, c.shard, c.root, dst, src, c.typ, c.op, g.algorithm, g.deterministic}
	if key == r.key {
		c.algorithm, c.kernel = r.algorithm, r.kernel
		return nil
	}
	if err := g.choose(c); err != nil {
		return err
	}
	r.key, r.algorithm, r.kernel = key, c.algorithm, c.kernel
	if c.kernel == &hostLLKernel {
		// A fingerprint now vouches for a slot, so that of a user's own collective of the same name must not match.
		c.digest.add(uint64(channel.LL))
		r.description = c.describe(1)
		r.fingerprint = endpoint.Compared(endpoint.Fingerprint(r.description.Fingerprint()))
	}
	return nil
}
