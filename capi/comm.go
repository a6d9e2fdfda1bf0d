//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"context"
	"errors"
	"strconv"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
)

// C has no contexts. ncclCommAbort ends a communicator's waits.
var background = context.Background()

// A comm is an ncclComm.
type comm struct {
	*ibchan.Comm
	group      *collectives.Group
	scaler     *gpu.Kernel
	ops        table[scalar]
	registered table[struct{}]

	// enqueuing is held for a call that takes several launches, and guards scratch.
	enqueuing sync.Mutex
	scratch   gpu.Span
}

var comms table[*comm]

func find(h *C.ibchan_handle) (*comm, error) {
	c, ok := comms.get(uint64(h.key))
	if !ok {
		return nil, badArgument("the communicator has been destroyed, or has not connected")
	}
	return c, nil
}

func connect(r *request) error {
	id := idOf(r)
	addr, secret, err := id.meeting()
	if err != nil {
		return err
	}
	defer id.release()
	c, err := ibchan.Connect(background, ibchan.Config{
		Rank: int(r.made.rank), Size: int(r.made.size), Addr: addr, Secret: secret,
		Memory: ibchan.GPUMemory, GPU: strconv.Itoa(int(r.made.device)), Geometry: ibchan.Geometry{Channels: int(r.channels)},
	})
	if err != nil {
		return err
	}
	return adopt(r.made, c)
}

// adopt makes h stand for a new communicator, or closes that.
func adopt(h *C.ibchan_handle, base *ibchan.Comm) (err error) {
	c := &comm{Comm: base}
	if c.group, err = collectives.New(base); err == nil {
		c.scaler, err = loadScaler(base.Device())
	}
	if err == nil {
		// Loading can wait for kernels, so no rank of this process may have one that waits for it.
		_, err = base.Exchange(background, nil)
	}
	if err != nil {
		base.Abort(err)
		return errors.Join(err, base.Close())
	}
	h.rank, h.size, h.device = C.int(c.Rank()), C.int(c.Size()), C.int(c.Device().Ordinal())
	h.key = C.uint64_t(comms.add(c))
	return nil
}

func (c *comm) split(r *request) error {
	part, err := c.Split(background, int(r.color), int(r.key))
	if err != nil || part == nil {
		return err
	}
	return adopt(r.made, part)
}

func (c *comm) shrink(r *request) error {
	if r.immediate == 0 {
		if err := c.Wait(background); err != nil {
			return err
		}
	}
	rest, _, err := c.Shrink(background, excludedOf(r)...)
	if err != nil {
		return err
	}
	return adopt(r.made, rest)
}

// end destroys or aborts. An earlier failure is no failure of either.
func (c *comm) end(r *request) error {
	if r.kind == C.KIND_ABORT {
		c.Abort(errors.New("ncclCommAbort was called"))
	}
	_ = c.Wait(background)
	if err := comms.remove(uint64(r.comm.key), "communicator"); err != nil {
		return err
	}
	return c.Close()
}

// count adds up the kernels' blocks and the bytes sent, of all the process's communicators.
func count(r *request) error {
	for _, c := range comms.all() {
		n, err := c.Counters()
		if errors.Is(err, ibchan.ErrClosed) {
			continue
		} else if err != nil {
			return err
		}
		r.answer[0] += C.uint64_t(n.Blocks)
		for _, channel := range n.Channels {
			r.answer[1] += C.uint64_t(channel.Bytes)
		}
	}
	return nil
}
