package abi

import "sync/atomic"

// Publish stores a counter with release ordering: behind all earlier loads and cached stores. An atomic store of
// Go's would also stall until those stores had taken their cache lines from other cores.
//
//go:noescape
func Publish(counter *atomic.Uint64, value uint64)
