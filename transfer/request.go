package transfer

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/cuda"
)

// A Request is a write or a read that has been started. Requests run concurrently and end in any order.
//
// If its context ends, the request starts no more pages, and is done when those on their way have arrived. However it
// ends, it does not touch its local memory or its slices once it is done. The same holds for the remote memory, unless
// the connection has ended: pages may then land until the owner has closed its [Peer] or its [Region].
// After an error, any of the destination's bytes may have been written.
type Request struct {
	plan
	ctx          context.Context
	op           ib.Opcode
	local        *Region
	remote       *Remote
	notification []byte
	after        *cuda.Event // nil if there is nothing to wait for
	before       *streamHold // nil if no stream waits
	stopWatching func() bool
	done         chan struct{}

	// These belong to the peer's goroutine until the data has been moved.
	parts int // that are queued or on their way
	err   error
}

// Write starts to copy pages from a local region to the remote one. It does not block, and the request reports any error.
func (r *Remote) Write(ctx context.Context, from *Region, pages Pages) *Request {
	return r.start(ctx, ib.Write, from, &pages)
}

// Read starts to copy pages from the remote region to a local one. It does not block, and the request reports any error.
func (r *Remote) Read(ctx context.Context, to *Region, pages Pages) *Request {
	return r.start(ctx, ib.Read, to, &pages)
}

// Done returns a channel that is closed when the request is done.
func (q *Request) Done() <-chan struct{} { return q.done }

// Wait waits until the request is done. It returns nil if all the pages have arrived, and the notification too.
// Kernels that are launched afterwards see the pages of a read.
func (q *Request) Wait() error {
	<-q.done
	return q.err
}

// ReleaseStream lets the stream in [Pages.Before] go on, whether or not the pages have arrived. Call it after an error, once
// you have made sure that the results of the stream's work will not be used. It may be repeated, and called from any goroutine.
func (q *Request) ReleaseStream() { q.before.release() }

func (r *Remote) start(ctx context.Context, op ib.Opcode, local *Region, pages *Pages) *Request {
	q := &Request{ctx: ctx, op: op, local: local, remote: r, notification: pages.Notification, done: make(chan struct{}), parts: 1}
	// The stream is held first, since its later work must not run behind a request that is refused either.
	err := q.orderWith(pages.After, pages.Before)
	if err == nil {
		err = q.check(pages)
	}
	if err == nil {
		err = q.hold()
	}
	if err != nil {
		q.finish(err)
		return q
	}
	if ctx.Done() != nil {
		q.stopWatching = context.AfterFunc(ctx, r.peer.review)
	}
	if !r.peer.post(q) {
		q.release()
		q.finish(context.Cause(r.peer.alive))
	}
	return q
}

func (q *Request) check(pages *Pages) (err error) {
	if err := checkNotification(q.ctx, q.notification); err != nil {
		return err
	}
	switch access := q.remote.grant.Access; {
	case q.local == nil || q.local.e != q.remote.peer.e:
		return invalid("the local region is not registered with this endpoint")
	case q.op == ib.Write && access&Writable == 0:
		return fmt.Errorf("the remote region is not writable: %w", os.ErrPermission)
	case q.op == ib.Read && access&Readable == 0:
		return fmt.Errorf("the remote region is not readable: %w", os.ErrPermission)
	}
	q.plan, err = newPlan(pages, q.local.Len(), q.remote.Len())
	return err
}

// hold keeps both regions until release.
func (q *Request) hold() error {
	if !q.remote.users.Hold() {
		return q.remote.cause
	}
	if !q.local.users.Hold() {
		q.remote.users.Release()
		return errRegionClosed
	}
	return nil
}

// orderWith marks after first, since it may be the stream that is then held.
func (q *Request) orderWith(after, before gpu.Stream) error {
	var afterErr, beforeErr error
	if after.Device() != nil {
		if afterErr = checkStream(after); afterErr == nil {
			q.after, afterErr = cuda.Stream(after).Mark()
		}
	}
	if before.Device() != nil {
		if beforeErr = checkStream(before); beforeErr == nil {
			q.before, beforeErr = q.remote.peer.e.holdStream(before)
		}
	}
	return cmp.Or(afterErr, beforeErr)
}

func checkStream(s gpu.Stream) error {
	_, capturing, err := cuda.Stream(s).Capturing()
	if err != nil {
		return invalid("%w", err)
	}
	if capturing {
		return invalid("the stream is being captured, and a graph cannot hold a request")
	}
	return nil
}

// release follows the last use of memory.
func (q *Request) release() {
	if q.stopWatching != nil {
		q.stopWatching()
	}
	q.local.users.Release()
	q.remote.users.Release()
}

// stopped reports whether the request is to start no more pages, and notes why.
func (q *Request) stopped() bool {
	switch {
	case q.err != nil:
	case q.ctx.Err() != nil:
		q.err = context.Cause(q.ctx)
	case q.remote.users.Closed():
		q.err = q.remote.cause
	case q.local.users.Closed():
		q.err = errRegionClosed
	}
	return q.err != nil
}

// endPart follows each part. After the last it sends the notification, which is thus behind the data of all lanes.
func (q *Request) endPart(err error) {
	if q.err == nil {
		q.err = err
	}
	if q.parts--; q.parts > 0 {
		return
	}
	p := q.remote.peer
	if q.err == nil && q.op == ib.Read && q.local.onGPU() {
		q.err = p.showWrites()
	}
	if q.err == nil {
		q.before.release()
	}
	q.release()
	if q.err != nil || q.notification == nil {
		q.finish(q.err)
		return
	}
	sent := p.call(kindNotify, q.notification)
	go func() {
		_, err := p.await(q.ctx, sent)
		q.finish(err)
	}()
}

func (q *Request) finish(err error) {
	op := "write"
	if q.op == ib.Read {
		op = "read"
	}
	if q.after != nil {
		closeSoon(q.after)
	}
	q.err = q.remote.peer.failed(op, err)
	close(q.done)
}
