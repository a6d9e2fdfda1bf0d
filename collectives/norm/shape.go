package norm

import "github.com/ibchan/ibchan/internal/quick"

//abigen:export
const (
	warpThreads = 32
	wordBytes   = 16
	rows        = 2 // words that a thread has of each piece
	mostWorkers = 16
)

// warpBytes is a worker's part of a piece.
const warpBytes = rows * warpThreads * wordBytes

// A shape cuts a token into pieces, and each piece into a part for each worker, which on a GPU is a warp. The part is rows
// of a word for each thread.
//
// That fixes the order in which a token's squares are added, on the host too. Each thread adds those of its own words
// from left to right. The sums of a worker's threads are then added by halves, and so are those of mostWorkers workers.
type shape struct{ tokenBytes, pieces, workers int }

func shapeOf(tokenBytes int) shape {
	pieces := quick.CeilDiv(tokenBytes, mostWorkers*warpBytes)
	return shape{tokenBytes, pieces, quick.CeilDiv(tokenBytes, pieces*warpBytes)}
}

// threadOf returns the thread that has a word of a token.
func (s shape) threadOf(word int) int {
	return word/(rows*warpThreads)%s.workers*warpThreads + word%warpThreads
}
