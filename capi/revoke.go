//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan"
)

var errRevoked = usageError{errors.New("the communicator has been revoked")}

// beginRevoke ends the communicator's kernels, and then the jobs that have been started on it. It waits for neither.
func (h *handle) beginRevoke() error {
	c, err := h.await()
	if err != nil {
		return err
	}
	if c.revoked.Swap(true) {
		return badArgument("the communicator has been revoked before")
	}
	err = c.abortForShrink(nil)
	h.revoke()
	return err
}

// awaitRevoke waits for the kernels to leave.
func (c *comm) awaitRevoke(ctx context.Context) error {
	for one := range c.both {
		_ = one.Wait(ctx) // It returns the abort, or an earlier failure, and the program has given up on both.
	}
	return nil
}

// checkRevoked refuses all but the requests that make a smaller communicator or give something up.
func (c *comm) checkRevoked(r *request) error {
	if !c.revoked.Load() {
		return nil
	}
	switch r.kind {
	case C.KIND_SPLIT, C.KIND_SHRINK, C.KIND_DESTROY, C.KIND_DESTROY_OP:
		return nil
	case C.KIND_FINALIZE:
		return badArgument("a communicator that has been revoked cannot be finalized; destroy it")
	}
	return errRevoked
}

// splitRevoked goes by way of a communicator of all ranks, since only a shrink works on one that has ended.
func (c *comm) splitRevoked(ctx context.Context, child *handle, color, key int) (*ibchan.Comm, error) {
	whole, _, err := c.Without(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = whole.Close() }() // It has carried no data.
	return parentOf(whole, child).Split(ctx, color, key)
}
