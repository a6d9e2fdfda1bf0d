//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/mixed"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/collectives/norm"
	"github.com/ibchan/ibchan/internal/private"
)

// An object is what a Create function of ibchan.h has made.
type object struct {
	io.Closer
	owner  *comm
	config C.ibchan_object_config
}

var objects table[*object]

// both yields the communicator, and only then looks for its twin.
func (c *comm) both(yield func(*ibchan.Comm) bool) {
	if !yield(c.Comm) {
		return
	}
	if second := c.twin.Load(); second != nil {
		yield(second)
	}
}

// each calls f for both, and returns the first error.
func (c *comm) each(f func(*ibchan.Comm) error) (err error) {
	for one := range c.both {
		err = cmp.Or(err, f(one))
	}
	return err
}

// connectTwin runs in a job of h, and so for one caller at a time.
func (c *comm) connectTwin(ctx context.Context, h *handle) (*ibchan.Comm, error) {
	if second := c.twin.Load(); second != nil {
		return second, second.Wait(ctx) // Setting up can wait for kernels.
	}
	parent := parentOf(c.Comm, h)
	private.OptionsOf(&parent).NoUserChannels = false
	second, err := parent.Split(ctx, 0, c.Rank())
	if err != nil {
		return nil, err
	}
	// Whatever ends c does so before it looks for the twin, so either that or this function ends the twin.
	c.twin.Store(second)
	if err := c.Err(); err != nil {
		second.Abort(err)
		return nil, errors.Join(err, second.Close())
	}
	return second, nil
}

func (c *comm) createObject(ctx context.Context, h *handle, r *request) error {
	second, err := c.connectTwin(ctx, h)
	if err != nil {
		return err
	}
	made, err := newObject(ctx, second, r.config)
	if err != nil {
		return err
	}
	// Loading a module can wait for running kernels, so no rank may launch one until all ranks have loaded.
	if _, err := second.Exchange(ctx, nil); err != nil {
		return errors.Join(err, made.Close())
	}
	*r.window = C.uintptr_t(objects.add(&object{made, c, *r.config}))
	return nil
}

func newObject(ctx context.Context, c *ibchan.Comm, cfg *C.ibchan_object_config) (io.Closer, error) {
	switch cfg.kind {
	case C.OBJECT_NORM:
		t, err := typeOf(cfg._type)
		if err != nil {
			return nil, err
		}
		return norm.New(ctx, c, norm.Config{Hidden: int(cfg.hidden), Type: t})
	case C.OBJECT_MIXED:
		return mixed.New(ctx, c, mixed.Config{})
	case C.OBJECT_DISPATCHER:
		return moe.New(ctx, c, moe.Config{
			Experts: int(cfg.experts), TopK: int(cfg.top_k), Hidden: int(cfg.hidden), MaxTokens: int(cfg.max_rows),
			FP8: bool(cfg.fp8), Packed: bool(cfg.packed), Channel: int(cfg.channel),
		})
	default:
		return moe.NewAllToAll(ctx, c, moe.AllToAllConfig{RowBytes: int(cfg.hidden), MaxRows: int(cfg.max_rows), Channel: int(cfg.channel)})
	}
}

func destroyObject(key uint64) error {
	o, _ := objects.get(key)
	if err := objects.remove(key, "object"); err != nil {
		return err
	}
	return o.Close()
}

// forgetObjects is for a communicator that has been closed, which has freed their memory.
func (c *comm) forgetObjects() { objects.removeAll(func(o *object) bool { return o.owner == c }) }
