//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"math"
	"strconv"
	"sync"

	"github.com/ibchan/ibchan/gpu"
)

// allocations holds the *gpu.Memory at each gpu.Ptr that ncclMemAlloc has returned.
var allocations sync.Map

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
	allocations.Store(memory.Ptr, memory)
	r.answer[0] = C.uint64_t(memory.Ptr)
	return nil
}

func free(p gpu.Ptr) error {
	memory, ok := allocations.LoadAndDelete(p)
	if !ok {
		return badArgument("%#x is not from ncclMemAlloc, or has been freed", uint64(p))
	}
	return memory.(*gpu.Memory).Close()
}

// register checks a buffer and gives it a handle. Calls stage it like any other.
func (c *comm) register(r *request) error {
	if err := c.Device().Check(gpu.Ptr(r.src), int(r.count)); err != nil {
		return badArgument("%w", err)
	}
	r.answer[0] = C.uint64_t(c.registered.add(struct{}{}))
	return nil
}
