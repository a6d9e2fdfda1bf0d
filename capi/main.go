//go:build cgo

// Command capi is the core of the NCCL-compatible library, built with -buildmode=c-shared. The C
// layer in shim has NCCL's symbols, and loads it on first use.
package main

// #include "request.h"
import "C"

import (
	"errors"
	"slices"
	"unsafe"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/private"
)

func main() {}

type request = C.ibchan_request

// A usageError is NCCL's invalid usage.
type usageError struct{ error }

func badArgument(format string, args ...any) error {
	return fault.New(fault.ErrInvalid, format, args...)
}

func resultOf(err error) C.ibchan_result {
	_, usage := errors.AsType[usageError](err)
	_, cuda := errors.AsType[gpu.Error](err)
	switch {
	case err == nil:
		return C.RESULT_SUCCESS
	case errors.Is(err, errInProgress):
		return C.RESULT_IN_PROGRESS
	case errors.Is(err, ibchan.ErrInvalid):
		return C.RESULT_INVALID_ARGUMENT
	case usage, errors.Is(err, ibchan.ErrMismatch), errors.Is(err, ibchan.ErrClosed):
		return C.RESULT_INVALID_USAGE
	case cuda, errors.Is(err, gpu.ErrUnavailable):
		return C.RESULT_CUDA_ERROR
	case errors.Is(err, ibchan.ErrPeerLost), errors.Is(err, ibchan.ErrAborted), errors.Is(err, ibchan.ErrTimeout):
		return C.RESULT_REMOTE_ERROR // Callers built before NCCL had a result for timeouts would reject it.
	}
	return C.RESULT_SYSTEM_ERROR
}

// isPrinted reports whether err is a communicator's failure, which the communicator has already written to stderr.
func isPrinted(err error) bool {
	failure, ok := errors.AsType[*ibchan.Error](err)
	return ok && slices.ContainsFunc(connectedAndTwins(), func(c *ibchan.Comm) bool { return private.Of(c).Printed.Load() == failure })
}

//export ibchanSubmit
func ibchanSubmit(first *C.ibchan_request, count C.size_t, message *C.ibchan_message) C.ibchan_result {
	var err error
	if first.kind >= C.KIND_UNIQUE_ID {
		err = syncEnvironment()
	}
	requests := unsafe.Slice(first, count)
	switch {
	case err != nil:
	case first.kind <= C.KIND_DESTROY_OP:
		err = enqueue(requests)
	case first.kind >= C.KIND_INIT:
		err = together(requests)
	default:
		err = serve(first)
	}
	if err != nil {
		text := unsafe.Slice((*byte)(unsafe.Pointer(&message.text)), len(message.text))
		text[copy(text[:len(text)-1], err.Error())] = 0
		message.printed = C.bool(isPrinted(err))
	}
	return resultOf(err)
}

func serve(r *request) error {
	switch r.kind {
	case C.KIND_UNIQUE_ID:
		return newID(idOf(r))
	case C.KIND_NEW_HANDLE:
		newHandle(r.made)
		return nil
	case C.KIND_ALLOC:
		return alloc(r)
	case C.KIND_FREE:
		return free(gpu.Ptr(r.src))
	case C.KIND_CALL_OBJECT:
		return callObject(r)
	case C.KIND_DESTROY_OBJECT:
		return destroyObject(uint64(r.src))
	case C.KIND_COUNTERS:
		return count(r)
	case C.KIND_VARIABLE:
		lookUpVariable(r)
		return nil
	}
	h, err := handleOf(r.comm)
	if err != nil {
		return err
	}
	switch r.kind {
	case C.KIND_ASYNC_ERROR:
		r.answer[0] = 1 // The result is the communicator's, and not this request's.
		return h.state()
	case C.KIND_ABORT:
		return h.abort()
	}
	c, err := h.await()
	if err != nil {
		return err
	}
	switch r.kind {
	case C.KIND_GROW_ID:
		return newRendezvous(idOf(r))
	case C.KIND_CREATE_OP:
		return c.createOp(r)
	case C.KIND_REGISTER:
		return c.register(r)
	case C.KIND_DEREGISTER:
		return c.deregister(uint64(r.src))
	default: // KIND_AWAIT
		return nil
	}
}

func idOf(r *request) *uniqueID { return (*uniqueID)(unsafe.Pointer(r.id)) }

func excludedOf(r *request) (ranks []int) {
	for _, rank := range unsafe.Slice(r.excluded, r.count) {
		ranks = append(ranks, int(rank))
	}
	return ranks
}
