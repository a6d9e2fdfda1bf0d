package moe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
)

// An engine is what a Dispatcher or an AllToAll shares with its copies.
type engine struct {
	comm *ibchan.Comm
	shape
	schedule
	hostOf, peers []int
	channel       int
	// far is nil if it would have no slots.
	near, far *channel.Window
	executor  executor

	// turn is held by a call, and guards the rest.
	turn  sync.Mutex
	check checker
	call  call
}

const opNew = "moe setup"

var errNotMade = fmt.Errorf("%w: it did not come from New or NewAllToAll", ibchan.ErrInvalid)

// newEngine takes the caller's configuration, for ranks to compare.
func newEngine(ctx context.Context, comm *ibchan.Comm, s shape, index int, config any) (*engine, error) {
	if channels := comm.Geometry().Channels; index < 0 || index >= channels {
		return nil, custom.Invalid(comm, opNew, fmt.Errorf("the channel is %d, and the communicator has %d", index, channels))
	}
	if err := custom.CompareConfigs(ctx, comm, opNew, config); err != nil {
		return nil, err
	}
	unfinished.forgetEnded()
	j := newJob(custom.NewLayout(comm.Topology().Hosts, comm.Rails()))
	e := &engine{comm: comm, shape: s, hostOf: j.HostOf, peers: j.peers(comm.Rank()), channel: index, check: checker{comm: comm}}
	if err := comm.Prepare(ctx, e.peers...); err != nil {
		return nil, err
	}
	j.combines = s.resultBytes != 0
	site, err := e.survey(ctx, j)
	if err != nil {
		return nil, err
	}
	e.schedule, e.nearSlots, e.farSlots = j.schedule(comm.Rank()), j.nearSlots(), j.farSlots()
	if comm.Device() == nil {
		e.executor, err = newHostExecutor(ctx, e)
	} else {
		e.executor, err = newGPUExecutor(ctx, e, site)
	}
	if err != nil {
		return nil, errors.Join(err, e.close())
	}
	return e, nil
}

// openWindows gives the near window so many bytes behind its banks.
func (e *engine) openWindows(ctx context.Context, s site, tail int) (err error) {
	open := func(onHost bool, n int) (*channel.Window, error) {
		if onHost {
			return e.comm.NewHostWindow(ctx, n)
		}
		return e.comm.NewWindow(ctx, n)
	}
	if e.near, err = open(s.NearOnHost, max(e.banksBytes(e.nearSlots)+tail, 1)); err == nil && e.farSlots > 0 {
		e.far, err = open(s.FarOnHost, e.banksBytes(e.farSlots))
	}
	return err
}

// A site is what the job's hardware means for an engine.
type site struct {
	// FarOnHost says that some NIC wants host memory. NearOnHost says that one may refuse even to register GPU memory.
	FarOnHost, NearOnHost bool
}

// An introduction is what a rank tells the others as an engine is made.
type introduction struct {
	// Unmapped says that the rank does not map some other of its host.
	Unmapped bool
	Site     site
}

func (e *engine) introduce() introduction {
	var mine introduction
	for _, p := range e.comm.Paths() {
		if p.Transport == ibchan.NVL {
			continue
		}
		mine.Unmapped = mine.Unmapped || e.hostOf[p.Peer] == e.hostOf[e.comm.Rank()]
		if p.Rings == ibchan.HostMemory {
			mine.Site.FarOnHost, mine.Site.NearOnHost = true, mine.Site.NearOnHost || p.NIC != "tcp"
		}
	}
	return mine
}

// survey exchanges introductions, and sets j.mapped.
func (e *engine) survey(ctx context.Context, j *job) (s site, _ error) {
	mine := e.introduce()
	message, _ := json.Marshal(mine) // Its fields cannot fail.
	messages, err := e.comm.Exchange(ctx, message)
	if err != nil {
		return s, err
	}
	j.mapped = true
	for rank, message := range messages {
		var theirs introduction
		if err := json.Unmarshal(message, &theirs); err != nil {
			return s, custom.Error(e.comm, opNew, fmt.Errorf("%w: rank %d is making another call: %w", ibchan.ErrMismatch, rank, err))
		}
		j.mapped = j.mapped && !theirs.Unmapped
		s.FarOnHost, s.NearOnHost = s.FarOnHost || theirs.Site.FarOnHost, s.NearOnHost || theirs.Site.NearOnHost
	}
	return s, nil
}

func (e *engine) close() error {
	if e == nil {
		return nil
	}
	if unfinished.forget(e) {
		// Peers would wait for this rank, and its next call would take their signals for its own.
		e.comm.Abort(errors.New("an exchange of tokens was closed between a send and its receive"))
	}
	return errors.Join(e.near.Close(), e.far.Close())
}
