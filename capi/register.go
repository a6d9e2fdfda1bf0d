//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// A window is a symmetric registration. The core's covers the whole allocation.
type window struct {
	*channel.Window
	key  uint64
	span gpu.Span // what was registered
}

func (c *comm) checkedSpan(r *request) (gpu.Span, error) {
	s := gpu.Span{Device: c.Device(), Ptr: gpu.Ptr(r.src), Len: int(r.count)}
	if err := s.Device.Check(s.Ptr, s.Len); err != nil {
		return s, badArgument("%w", err)
	}
	return s, nil
}

// register gives a buffer a handle. Peers need not have done the same, so calls still stage it.
func (c *comm) register(r *request) error {
	_, err := c.checkedSpan(r)
	if err == nil {
		r.answer[0] = C.uint64_t(c.registered.add(struct{}{}))
	}
	return err
}

// registerWindow makes a window if all ranks name the same part of an allocation of one size from
// ncclMemAlloc. Otherwise it is register.
func (c *comm) registerWindow(r *request) error {
	span, refusal := c.checkedSpan(r)
	memory := allocationOf(span)
	var mine []byte
	if refusal == nil && memory != nil {
		mine = fmt.Append(nil, memory.Len, span.Ptr-memory.Ptr, span.Len)
	}
	// Even after a refusal, since the others wait.
	all, err := c.Exchange(background, mine)
	if err != nil || refusal != nil {
		return cmp.Or(refusal, err)
	}
	var shared *channel.Window
	if mine != nil && !slices.ContainsFunc(all, func(theirs []byte) bool { return !bytes.Equal(theirs, mine) }) {
		if shared, err = c.Register(background, memory); err != nil {
			return err
		}
	}
	key := c.registered.add(struct{}{})
	*r.window = C.uintptr_t(key)
	if shared != nil {
		c.enqueuing.Lock()
		defer c.enqueuing.Unlock()
		c.windows = append(c.windows, window{shared, key, span})
	}
	return nil
}

func (c *comm) deregister(key uint64) error {
	if err := c.registered.remove(key, "registration"); err != nil {
		return err
	}
	c.enqueuing.Lock()
	defer c.enqueuing.Unlock()
	i := slices.IndexFunc(c.windows, func(w window) bool { return w.key == key })
	if i < 0 {
		return nil
	}
	w := c.windows[i]
	c.windows = slices.Delete(c.windows, i, i+1)
	return w.Close()
}

// inWindow returns b as a registered buffer, if a window holds it. The caller holds enqueuing.
func (c *comm) inWindow(b ibchan.Buffer) ibchan.Buffer {
	for _, w := range c.windows {
		if holds(w.span, b.Ptr(), b.Len()) {
			return ibchan.Registered(w.Window, int(b.Ptr()-w.Span().Ptr), b.Len(), b.Type())
		}
	}
	return b
}
