package wiring

import "time"

// Bridge is what package channel offers to package ibchan alone, and sets as it starts.
// Both it and a Set have more methods, in terms of channel's types, which this package
// cannot import: ibchan asserts those.
var Bridge interface {
	// NewSet returns the channels of a connected rank.
	NewSet(*Rank) Set
}

// A Set is all of one rank's channels.
type Set interface {
	// Retire waits up to limit for running calls to return, and reports whether they
	// all did, after which the set touches no shared memory. The communicator must
	// have failed or closed.
	Retire(limit time.Duration) bool
}
