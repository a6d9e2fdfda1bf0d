package reduce

const cacheLine = 64

// Stores says how bytes reach memory. Either way a later atomic store publishes them.
type Stores uint8

const (
	// Cached stores leave the bytes in this core's cache.
	Cached Stores = iota
	// Streamed stores go past the caches, where the processor can, and so need not
	// first fetch the lines that they replace.
	Streamed
)

const (
	// Below peerBytes, the wait for memory costs more than streaming saves.
	peerBytes = 4 << 10
	// From outputBytes, the start of a buffer has left the core's cache when the end is
	// written. The built-in copy streams from the same size.
	outputBytes = 2 << 20
	// Outputs of sharedOutputBytes in all, with inputs as long, fill the cache that a few cores of an EPYC share.
	sharedOutputBytes = 16 << 20
)

// splitCache says that cores may not share their last cache, even within a socket. To take
// a line back from such a core is several times slower than to write memory.
var splitCache = hasSplitCache()

// ForPeer returns how to store n bytes that only another core will read.
func ForPeer(n int) Stores {
	if splitCache && n >= peerBytes {
		return Streamed
	}
	return Cached
}

// ForOutput returns how to fill a buffer of n bytes, none of which is read meanwhile. sharers is how many peers are known to
// share this core's last cache. While all their buffers fit there, a call need not touch memory, and streaming would slow it.
func ForOutput(n, sharers int) Stores {
	if n < outputBytes || sharers > 0 && n <= sharedOutputBytes/(sharers+1) {
		return Cached
	}
	return Streamed
}
