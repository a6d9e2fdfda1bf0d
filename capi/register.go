//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// A window is a symmetric registration. The ibchan window behind it covers the whole allocation.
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

// A registration is what ncclCommRegister or ncclCommWindowRegister has returned a handle for.
type registration struct {
	*ibchan.Registration
	span gpu.Span
}

func (c *comm) addRegistration(span gpu.Span) (key uint64, _ error) {
	local, err := c.RegisterBuffer(span)
	if err != nil {
		return 0, err
	}
	return c.registered.add(registration{local, span}), nil
}

func (c *comm) register(r *request) error {
	span, err := c.checkedSpan(r)
	if err != nil {
		return err
	}
	key, err := c.addRegistration(span)
	r.answer[0] = C.uint64_t(key)
	return err
}

// registerWindow makes a window if all ranks name the same part of equally large allocations from ncclMemAlloc, and
// their paths reach GPU memory. Otherwise it falls back on register.
func (c *comm) registerWindow(r *request) error {
	span, refusal := c.checkedSpan(r)
	memory := allocationOf(span)
	var mine []byte
	// A NIC that cannot reach rings in GPU memory might refuse the window too, which would fail the communicator.
	staged := slices.ContainsFunc(c.Paths(), func(p ibchan.Path) bool { return p.Rings != ibchan.GPUMemory })
	if refusal == nil && memory != nil && !staged {
		mine = fmt.Append(nil, memory.Len, span.Ptr-memory.Ptr, span.Len)
	}
	// A rank takes part even if it has refused the buffer, since the other ranks are waiting.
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
	// A window is registered too, for calls whose other buffer is not in one.
	key, err := c.addRegistration(span)
	if err != nil {
		return err
	}
	*r.window = C.uintptr_t(key)
	if shared != nil {
		c.windows.add(window{shared, key, span})
	}
	return nil
}

func (c *comm) deregister(key uint64) error {
	local, _ := c.registered.get(key)
	if err := c.registered.remove(key, "registration"); err != nil {
		return err
	}
	return errors.Join(local.Close(), c.windows.close(func(w window) bool { return w.key == key }))
}

// windows holds one communicator's windows.
type windows struct {
	mu   sync.Mutex
	open []window
}

func (ws *windows) add(w window) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.open = append(ws.open, w)
}

func (ws *windows) close(chosen func(window) bool) (err error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, w := range ws.open {
		if chosen(w) {
			err = errors.Join(err, w.Close())
		}
	}
	ws.open = slices.DeleteFunc(ws.open, chosen)
	return err
}

// inWindow returns b as a registered buffer, if a window holds it.
func (c *comm) inWindow(b ibchan.Buffer) ibchan.Buffer {
	c.windows.mu.Lock()
	defer c.windows.mu.Unlock()
	for _, w := range c.windows.open {
		if holds(w.span, b.Ptr(), b.Len()) {
			return ibchan.Registered(w.Window, int(b.Ptr()-w.Span().Ptr), b.Len(), b.Type())
		}
	}
	return b
}
