//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"cmp"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
)

// A message is a send or a receive.
type message struct {
	data     ibchan.Buffer
	peer     int
	receives bool
}

// A batch is one group's sends and receives. Its slices are kept, so that a call allocates nothing.
type batch struct {
	messages  []message
	transfers []collectives.Transfer
	written   intervals
}

// transfers launches the sends and receives that share the first request's communicator, on that request's stream.
func (c *comm) transfers(requests []request) error {
	c.enqueuing.Lock()
	defer c.enqueuing.Unlock()
	first, b := &requests[0], &c.batch
	b.messages, b.transfers = b.messages[:0], b.transfers[:0]
	var others []gpu.Stream
	for i := range requests {
		r := &requests[i]
		if !isTransfer(r) || r.comm != first.comm {
			continue
		}
		dst, src, err := c.buffers(r)
		if err != nil {
			return err
		}
		m := message{src, int(r.peer), r.kind == C.KIND_RECV}
		if m.receives {
			m.data = dst
		}
		b.messages = append(b.messages, m)
		if r.stream != first.stream && !slices.Contains(others, c.stream(r)) {
			others = append(others, c.stream(r))
		}
	}
	if err := c.touch(others...); err != nil {
		return err
	}
	if err := c.setAside(b.messages, c.stream(first)); err != nil {
		return err
	}
	for _, m := range b.messages {
		transfer := collectives.Send
		if m.receives {
			transfer = collectives.Recv
		}
		b.transfers = append(b.transfers, transfer(m.peer, m.data))
	}
	// NCCL lets receives overlap, and PyTorch's pipelines make two into one tensor.
	if err := c.group.Unchecked().On(c.stream(first)).SendRecv(background, b.transfers...); err != nil {
		return err
	}
	return c.touch(others...)
}

// setAside copies a send's data to scratch memory if the group also receives into its buffer. NCCL accepts that, and
// nccl-tests does it.
func (c *comm) setAside(messages []message, stream gpu.Stream) error {
	var moved []*ibchan.Buffer
	written := &c.batch.written
	written.collect(messages)
	for i := range messages {
		m := &messages[i]
		if !m.receives && written.overlaps(m.data) {
			if err := c.Device().Check(m.data.Ptr(), m.data.Len()); err != nil {
				return badArgument("%w", err)
			}
			moved = append(moved, &m.data)
		}
	}
	if moved == nil {
		return nil
	}
	return c.copyToScratch(c.group, stream, moved...)
}

// An interval is the addresses from start to just before end.
type interval struct{ start, end gpu.Ptr }

// intervals is a sorted list of intervals that do not overlap.
type intervals []interval

// collect sets s to the memory that a group receives into.
func (s *intervals) collect(messages []message) {
	all := (*s)[:0]
	for _, m := range messages {
		if m.receives && m.data.Len() > 0 {
			all = append(all, interval{m.data.Ptr(), m.data.Ptr() + gpu.Ptr(m.data.Len())})
		}
	}
	slices.SortFunc(all, func(a, b interval) int { return cmp.Compare(a.start, b.start) })
	merged := all[:0]
	for _, next := range all {
		if last := len(merged) - 1; last >= 0 && next.start <= merged[last].end {
			merged[last].end = max(merged[last].end, next.end)
		} else {
			merged = append(merged, next)
		}
	}
	*s = merged
}

func (s intervals) overlaps(b ibchan.Buffer) bool {
	i, _ := slices.BinarySearchFunc(s, b.Ptr()+1, func(v interval, p gpu.Ptr) int { return cmp.Compare(v.end, p) })
	return i < len(s) && b.Len() > 0 && s[i].start < b.Ptr()+gpu.Ptr(b.Len())
}

// touch makes an empty launch in each stream. A communicator's launches run in order, so its next launch follows the
// streams' work, and the streams' later work follows its last launch.
func (c *comm) touch(streams ...gpu.Stream) error {
	for _, stream := range streams {
		if err := c.scale(stream, scaleArgs{}); err != nil {
			return err
		}
	}
	return nil
}
