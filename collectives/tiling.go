package collectives

import (
	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/quick"
)

const (
	wordBytes = 16
	// scratchBytes bounds a rank's scratch. A plan that needs many chunks of it gets
	// smaller tiles.
	scratchBytes = 32 << 20
	maxTileBytes = 1 << 30
	// hotRingBytes is how much of a mapped peer's rings a call on host memory uses. More
	// would not stay in the core's own cache.
	hotRingBytes = 512 << 10
)

// A tiling says how one call's buffers fall into chunks and tiles. All ranks that make
// the same call arrive at the same tiling.
type tiling struct {
	// shard is the size of a shard or, if offsets is set, of the largest.
	shard int
	// offsets has where each of uneven shards starts, and the last ends.
	offsets []int
	// A shard has chunks of chunk bytes, of which the last may be short or empty.
	chunks, chunk int
	// Copy r of the plan takes tiles r, r+replicas, and so on.
	tile, replicas int
	// A wide operand has width times the bytes of its tile. The chunks in a slot or in scratch are stride apart.
	width, stride int
}

// tiling spreads a call over the channels, in tiles that are multiples of grain if
// they can be.
func (n *needs) tiling(g ibchan.Geometry, shard, grain int, byNIC bool) tiling {
	c := tiling{shard: shard, chunks: n.chunks, chunk: shard}
	if n.chunks > 1 {
		c.chunk = quick.RoundUp(quick.CeilDiv(shard, n.chunks), wordBytes)
	}
	replicas, limit := quick.Div(g.Channels, n.channels), n.tileLimit(g, byNIC)
	// Every tile costs a fence or a message, so they are as large as they can be.
	c.tile = min(quick.RoundUp(blockShare(c.chunk, replicas), grain), quick.RoundUp(max(c.chunk, 1), wordBytes), limit)
	c.replicas = max(min(quick.CeilDiv(c.chunk, c.tile), replicas), 1)
	c.width = max(n.width, 1)
	c.stride = c.width * c.tile
	return c
}

// acceptsShard reports whether shards of so many bytes fall into chunks that the plan can work with.
func (n *needs) acceptsShard(shard int) bool {
	return !n.whole || n.chunks == 1 || quick.Mod(shard, n.chunks*wordBytes) == 0
}

// A short call spreads over fewBlocks, which shortens it. It takes another multiprocessor from the program's own kernels
// only for each blockBytes.
//
//abigen:export
const (
	fewBlocks  = 8
	blockBytes = 16 << 10
)

// blockShare returns how many bytes each block takes, if there are up to so many blocks.
func blockShare(bytes, blocks int) int {
	return max(quick.CeilDiv(bytes, blocks), min(quick.CeilDiv(bytes, fewBlocks), blockBytes), 1)
}

// tileLimit is the largest tile. byNIC says that some ranks of the job may not map
// each other.
func (n *needs) tileLimit(g ibchan.Geometry, byNIC bool) int {
	limit := maxTileBytes
	if n.bounded || byNIC {
		limit = quick.Div(g.SlotBytes(), n.parts)
	}
	if n.scratchChunks > 0 {
		limit = min(limit, scratchBytes/(n.scratchChunks*n.scratchDepth()*(g.Channels/n.channels)))
	}
	return quick.Div(limit, n.leastBytes()) * wordBytes
}

// leastBytes is the room that a chunk takes in a slot or in scratch with the smallest tile.
func (n *needs) leastBytes() int { return max(n.width, 1) * wordBytes }

// scratchDepth is how many copies of its scratch a replica has.
func (n *needs) scratchDepth() int { return scratchCopies + n.lag }

// rounds counts the tiles that a replica takes from each chunk.
func (c *tiling) rounds(tiles, replica int) int {
	return quick.CeilDiv(max(tiles-replica, 0), c.replicas)
}

// start returns where a chunk lies in its buffer.
func (c *tiling) start(chunk int) int {
	if c.offsets != nil {
		return c.offsets[chunk]
	}
	return quick.Div(chunk, c.chunks)*c.shard + quick.Mod(chunk, c.chunks)*c.chunk
}

// length returns the bytes of a chunk. For whole, it returns those of the longest.
func (c *tiling) length(chunk int) int {
	switch {
	case chunk == whole:
		return c.chunk
	case c.offsets != nil:
		return c.offsets[chunk+1] - c.offsets[chunk]
	}
	return max(min(c.chunk, c.shard-quick.Mod(chunk, c.chunks)*c.chunk), 0)
}

// bytes returns the length of the tile at offset in a chunk.
func (c *tiling) bytes(chunk, offset int) int { return max(min(c.length(chunk)-offset, c.tile), 0) }

// skips reports whether both ends of a slot leave it out because it is empty. Both must
// know its chunk for that, and they do in the plans that serve uneven shards.
func (c *tiling) skips(chunk, offset int) bool {
	return c.offsets != nil && c.bytes(chunk, offset) == 0
}

// slotBytes is how much of a slot its parts take. wide is that of the last.
func (c *tiling) slotBytes(parts, chunk, offset int, wide bool) int {
	if parts > 1 {
		chunk = whole
	}
	return (parts-1)*c.stride + c.widen(c.bytes(chunk, offset), wide)
}

// widen returns the size of an operand for n bytes of a tile.
func (c *tiling) widen(n int, wide bool) int {
	if wide {
		return n * c.width
	}
	return n
}
