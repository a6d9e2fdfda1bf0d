//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"cmp"
	"context"
)

// A job is a call that waits for other ranks. A communicator's jobs run in order, and side by
// side with those of others.
type job struct {
	nonblocking bool
	// grows says that the job's failure is only that of the communicator that it makes.
	grows bool
	done  chan struct{}
	err   error // valid once done
}

func (j *job) state() error {
	select {
	case <-j.done:
		return j.err
	default:
		return errInProgress
	}
}

// together starts a job for each request, and waits for those that block.
func together(requests []request) (err error) {
	var jobs []*job
	for i := range requests {
		j, refusal := start(&requests[i])
		if refusal != nil {
			err = cmp.Or(err, refusal)
			continue
		}
		jobs = append(jobs, j)
	}
	var progress error
	for _, j := range jobs {
		if j.nonblocking {
			progress = errInProgress
			continue
		}
		<-j.done
		err = cmp.Or(err, j.err)
	}
	return cmp.Or(err, progress)
}

func start(r *request) (*job, error) {
	owner, err := handleOf(cmp.Or(r.comm, r.made))
	if err != nil {
		return nil, err
	}
	// Aborting either the parent or the new communicator ends the job.
	made, err := handleOf(cmp.Or(r.made, r.comm))
	if err != nil {
		return nil, err
	}
	j, work := &job{nonblocking: bool(r.nonblocking), grows: r.kind == C.KIND_GROW, done: make(chan struct{})}, workOf(r, owner, made)
	if c := owner.comm.Load(); c != nil && r.kind == C.KIND_SHRINK && r.immediate != 0 {
		// Abort now, since an earlier job may be waiting for a rank that hangs. The shrink's own job reports any
		// refusal.
		_ = c.abortForShrink(excludedOf(r))
	}
	if r.kind == C.KIND_REVOKE {
		if err := owner.beginRevoke(); err != nil {
			return nil, err
		}
	} else if c := owner.comm.Load(); c != nil {
		if err := c.checkRevoked(r); err != nil {
			return nil, err
		}
	}
	revocable := owner.unrevoked.Err() == nil
	before := owner.last.Swap(j)
	if r.made != nil {
		made.last.Store(j)
		made.making.Store(j)
	}
	go func() {
		defer close(j.done)
		ctx, cancel := context.WithCancelCause(owner.life)
		defer cancel(nil)
		defer context.AfterFunc(made.life, func() { cancel(errAborted) })()
		if revocable {
			defer context.AfterFunc(owner.unrevoked, func() { cancel(errRevoked) })()
		}
		if before != nil {
			<-before.done
		}
		j.err = work(ctx)
	}()
	return j, nil
}

// workOf copies what a job needs, since the request is gone once a nonblocking call returns.
func workOf(original *request, owner, made *handle) func(context.Context) error {
	r := *original
	var excluded []int
	var id *uniqueID
	if r.id != nil {
		id = new(*idOf(&r))
	}
	switch r.kind {
	case C.KIND_INIT:
		return func(ctx context.Context) error { return made.connect(ctx, id.configure) }
	case C.KIND_GROW:
		if r.comm == nil {
			return func(ctx context.Context) error { return made.connect(ctx, id.rendezvous) }
		}
	case C.KIND_DESTROY:
		return owner.destroy
	case C.KIND_SHRINK:
		excluded = excludedOf(&r)
	}
	return func(ctx context.Context) error {
		c, err := owner.await()
		if err != nil {
			return err
		}
		switch r.kind {
		case C.KIND_SPLIT:
			return c.split(ctx, made, int(r.color), int(r.key))
		case C.KIND_SHRINK:
			return c.shrink(ctx, made, excluded, r.immediate != 0)
		case C.KIND_GROW:
			return c.grow(ctx, made, id)
		case C.KIND_REVOKE:
			return c.awaitRevoke(ctx)
		case C.KIND_WINDOW:
			return c.registerWindow(&r)
		case C.KIND_CREATE_OBJECT:
			return c.createObject(ctx, owner, &r)
		default:
			return c.finalize(ctx)
		}
	}
}
