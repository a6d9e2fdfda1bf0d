package moe

import (
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/ibchan/ibchan"
)

// unfinished has the process's calls that have been sent and not yet received. A signal does not say
// whose it is, so a channel can have only one.
var unfinished = openCalls{calls: make(map[channelID]openCall)}

type openCalls struct {
	mu    sync.Mutex
	calls map[channelID]openCall
}

type channelID struct {
	comm    *ibchan.Comm
	channel int
}

type openCall struct {
	engine *engine
	kind   kind
}

// admit refuses a call that is out of turn.
func (o *openCalls) admit(e *engine, c *call) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	open, busy := o.calls[channelID{e.comm, e.channel}]
	switch {
	case c.halves == receiving && open != openCall{e, c.kind}:
		return errors.New("there is no send for this receive")
	case c.halves != receiving && busy:
		return fmt.Errorf("a %v on channel %d has been sent and not yet received", open.kind, e.channel)
	}
	return nil
}

// note follows a call that has been made.
func (o *openCalls) note(e *engine, c *call) {
	if c.halves != sending {
		o.forget(e)
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.calls[channelID{e.comm, e.channel}] = openCall{e, c.kind}
}

// forgetEnded drops the calls of communicators that ended between a send and its receive, whose engines need no Close.
func (o *openCalls) forgetEnded() {
	o.mu.Lock()
	defer o.mu.Unlock()
	maps.DeleteFunc(o.calls, func(id channelID, _ openCall) bool { return id.comm.Err() != nil })
}

// forget ends the engine's open call, and reports whether it had one.
func (o *openCalls) forget(e *engine) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	id := channelID{e.comm, e.channel}
	if o.calls[id].engine != e {
		return false
	}
	delete(o.calls, id)
	return true
}
