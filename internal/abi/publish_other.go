//go:build !amd64

package abi

import "sync/atomic"

// Publish stores a counter with release ordering: behind all earlier loads and stores.
func Publish(counter *atomic.Uint64, value uint64) { counter.Store(value) }
