//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"errors"
	"math"
	"strconv"
	"sync"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/memrange"
)

// allocations holds what ncclMemAlloc has returned, by address.
var allocations = struct {
	sync.Mutex
	at map[gpu.Ptr]*gpu.Memory
}{at: make(map[gpu.Ptr]*gpu.Memory)}

func alloc(r *request) error {
	if r.count > math.MaxInt {
		return badArgument("%d bytes are too many", r.count)
	}
	device, err := gpu.Select(strconv.Itoa(int(r.device)), 0)
	if err != nil {
		return err
	}
	memory, err := device.AllocShared(int(r.count))
	if err != nil {
		return err
	}
	allocations.Lock()
	defer allocations.Unlock()
	allocations.at[memory.Ptr] = memory
	r.answer[0] = C.uint64_t(memory.Ptr)
	return nil
}

func free(p gpu.Ptr) error {
	allocations.Lock()
	memory, ok := allocations.at[p]
	delete(allocations.at, p)
	allocations.Unlock()
	if !ok {
		return badArgument("%#x is not from ncclMemAlloc, or has been freed", uint64(p))
	}
	// A window that outlived the memory would match the next allocation at this address.
	var err error
	for _, c := range connected() {
		err = errors.Join(err, c.windows.close(func(w window) bool { return holds(memory.Span, w.span.Ptr, w.span.Len) }))
		// Peers would keep the memory mapped.
		for _, r := range c.registered.all() {
			if holds(memory.Span, r.span.Ptr, r.span.Len) {
				err = errors.Join(err, r.Close())
			}
		}
	}
	return errors.Join(err, memory.Close())
}

// allocationOf returns the memory from ncclMemAlloc that holds a span, or nil.
func allocationOf(s gpu.Span) *gpu.Memory {
	allocations.Lock()
	defer allocations.Unlock()
	for _, memory := range allocations.at {
		if memory.Device == s.Device && holds(memory.Span, s.Ptr, s.Len) {
			return memory
		}
	}
	return nil
}

func holds(s gpu.Span, p gpu.Ptr, n int) bool {
	return memrange.Of(s.Ptr, s.Len).Contains(memrange.Of(p, n))
}
