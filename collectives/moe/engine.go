package moe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// An engine is what a Dispatcher or an AllToAll shares with its copies.
type engine struct {
	comm *ibchan.Comm
	shape
	schedule
	hostOf, peers []int
	channel       int
	window        *channel.Window
	executor      executor

	// turn is held by a call, and guards the rest.
	turn  sync.Mutex
	check checker
	call  call
}

const opNew = "new"

var errNotMade = fmt.Errorf("%w: it did not come from New or NewAllToAll", ibchan.ErrInvalid)

func usable(comm *ibchan.Comm) error {
	if comm == nil {
		return fmt.Errorf("%w: the communicator is nil", ibchan.ErrInvalid)
	}
	return comm.Err()
}

func errorIn(comm *ibchan.Comm, op string, err error) error {
	return &ibchan.Error{Op: op, Rank: comm.Rank(), Peer: -1, Channel: -1, Err: err}
}

func invalid(comm *ibchan.Comm, op string, err error) error {
	return errorIn(comm, op, fmt.Errorf("%w: %w", ibchan.ErrInvalid, err))
}

func defaultStream(comm *ibchan.Comm) gpu.Stream {
	if comm.Device() == nil {
		return gpu.Stream{}
	}
	return comm.Device().Stream(0)
}

// newEngine takes the caller's configuration as text, for ranks to compare.
func newEngine(ctx context.Context, comm *ibchan.Comm, s shape, index int, config string) (*engine, error) {
	if channels := comm.Geometry().Channels; index < 0 || index >= channels {
		return nil, invalid(comm, opNew, fmt.Errorf("the channel is %d, and the communicator has %d", index, channels))
	}
	j, err := newJob(comm.Topology().Hosts)
	if err != nil {
		return nil, errorIn(comm, opNew, err)
	}
	e := &engine{comm: comm, shape: s, hostOf: j.hostOf, peers: j.peers(comm.Rank()), channel: index, check: checker{comm: comm}}
	if err := comm.Prepare(ctx, e.peers...); err != nil {
		return nil, err
	}
	sharers, err := e.compare(ctx, j, config)
	if err != nil {
		return nil, err
	}
	e.schedule, e.slots = j.schedule(comm.Rank()), j.slots(s.resultBytes != 0)
	if comm.Device() == nil {
		e.executor, err = newHostExecutor(ctx, e)
	} else {
		e.executor, err = newGPUExecutor(ctx, e, sharers)
	}
	if err != nil {
		return nil, errors.Join(err, e.window.Close())
	}
	return e, nil
}

// An introduction is what a rank tells the others as an engine is made.
type introduction struct {
	Config string
	GPU    gpu.UUID
	// Mapped says that the rank maps all others of its host.
	Mapped bool
}

// compare checks that all ranks have one configuration. It sets j.mapped, and counts the ranks on this one's GPU.
func (e *engine) compare(ctx context.Context, j *job, config string) (sharers int, err error) {
	mine := introduction{Config: config}
	mine.Mapped = !slices.ContainsFunc(e.comm.Paths(), func(p ibchan.Path) bool {
		return j.hostOf[p.Peer] == j.hostOf[e.comm.Rank()] && p.Transport != ibchan.NVL
	})
	if device := e.comm.Device(); device != nil {
		mine.GPU = device.UUID()
	}
	message, _ := json.Marshal(mine) // Its fields cannot fail.
	messages, err := e.comm.Exchange(ctx, message)
	if err != nil {
		return 0, err
	}
	j.mapped = true
	for rank, message := range messages {
		var theirs introduction
		if json.Unmarshal(message, &theirs) != nil || theirs.Config != config {
			return 0, errorIn(e.comm, opNew, fmt.Errorf("%w: this rank has %s, and rank %d has %q", ibchan.ErrMismatch, config, rank, theirs.Config))
		}
		j.mapped = j.mapped && theirs.Mapped
		if theirs.GPU == mine.GPU {
			sharers++
		}
	}
	return sharers, nil
}

func (e *engine) close() error {
	if e == nil {
		return nil
	}
	if unfinished.forget(e) {
		// Peers would wait for this rank, and its next call would take their signals for its own.
		e.comm.Abort(errors.New("an exchange of tokens was closed between a send and its receive"))
	}
	return e.window.Close()
}
