//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/fault"
)

// A handle is an ncclComm, from before it has connected until it is destroyed or aborted.
type handle struct {
	c *C.ibchan_handle
	// life is cancelled by an abort.
	life   context.Context
	cancel context.CancelCauseFunc
	// unrevoked ends with a revoke, and with it the jobs that were started before.
	unrevoked context.Context
	revoke    context.CancelFunc
	// comm is nil until the job in making has connected it.
	comm         atomic.Pointer[comm]
	making, last atomic.Pointer[job]
}

var handles table[*handle]

var (
	errInProgress = errors.New("the call is in progress")
	errAborted    = fault.New(ibchan.ErrAborted, "ncclCommAbort was called")
)

func newHandle(c *C.ibchan_handle) {
	h := &handle{c: c}
	h.life, h.cancel = context.WithCancelCause(background)
	h.unrevoked, h.revoke = context.WithCancel(background)
	c.key = C.uint64_t(handles.add(h))
}

func handleOf(c *C.ibchan_handle) (*handle, error) {
	h, ok := handles.get(uint64(c.key))
	if !ok {
		return nil, badArgument("the communicator has been destroyed")
	}
	return h, nil
}

// find returns a handle's communicator, as await does.
func find(c *C.ibchan_handle) (*comm, error) {
	h, err := handleOf(c)
	if err != nil {
		return nil, err
	}
	return h.await()
}

// await returns the communicator once it has connected. It waits because some programs in NCCL's guide do not poll
// first.
func (h *handle) await() (*comm, error) {
	if c := h.comm.Load(); c != nil {
		return c, nil
	}
	making := h.making.Load()
	if making == nil {
		return nil, badArgument("the communicator has not connected: the group that makes it is still open, or has failed")
	}
	<-making.done
	return h.comm.Load(), making.err
}

// connected returns the process's communicators.
func connected() (all []*comm) {
	for _, h := range handles.all() {
		if c := h.comm.Load(); c != nil {
			all = append(all, c)
		}
	}
	return all
}

// connectedAndTwins adds their twins.
func connectedAndTwins() (all []*ibchan.Comm) {
	for _, c := range connected() {
		all = slices.AppendSeq(all, c.both)
	}
	return all
}

// publish makes h stand for c, unless it has been aborted meanwhile.
func (h *handle) publish(c *comm) error {
	if h.c.size == 0 {
		h.c.rank, h.c.device = C.int(c.Rank()), C.int(c.Device().Ordinal())
		atomic.StoreInt32((*int32)(unsafe.Pointer(&h.c.size)), int32(c.Size()))
	}
	// An abort cancels life before it looks for c, so either the abort or this function closes c.
	h.comm.Store(c)
	return context.Cause(h.life)
}

// state returns what ncclCommGetAsyncError reports.
func (h *handle) state() error {
	making := h.making.Load()
	if making == nil {
		return errInProgress
	}
	if err := making.state(); err != nil {
		return err
	}
	// A watchdog's thread must not see the progress of another thread's blocking call.
	if last := h.last.Load(); last.nonblocking {
		if err := last.state(); err != nil && (!last.grows || errors.Is(err, errInProgress)) {
			return err
		}
	}
	if c := h.comm.Load(); !c.replaced.Load() {
		return c.each((*ibchan.Comm).Err)
	}
	return nil
}

// abortLimit keeps an abort under a second. Clean-up that takes longer, as in a call of the driver, goes on in the
// background.
const abortLimit = 800 * time.Millisecond

// abort ends the communicator and its jobs. It does not report an earlier failure of the communicator.
func (h *handle) abort() error {
	limit := time.After(abortLimit)
	if c := h.comm.Load(); c != nil {
		// Otherwise a job's end would be the first error.
		for one := range c.both {
			one.Abort(errAborted)
		}
	}
	h.cancel(errAborted)
	ended := make(chan error, 1)
	go func() {
		err := h.close()
		if last := h.last.Load(); last != nil {
			<-last.done
		}
		ended <- err
	}()
	select {
	case err := <-ended:
		return err
	case <-limit:
		h.forget()
		return nil
	}
}

// destroy first waits for the kernels to end and their data to arrive. Like abort, it does not report an earlier
// failure.
func (h *handle) destroy(ctx context.Context) error {
	if c := h.comm.Load(); c != nil {
		_ = c.drain(ctx)
	}
	return h.close()
}

func (h *handle) close() (err error) {
	if c := h.comm.Load(); c != nil {
		err = c.each((*ibchan.Comm).Close)
		c.forgetObjects()
	}
	h.forget()
	return err
}

// forget may be repeated, since an abort may end a destroy's wait.
func (h *handle) forget() { _ = handles.remove(uint64(h.c.key), "communicator") }
