package moe

import (
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
)

// A checker holds and checks the buffers of a call, and keeps the first mistake.
type checker struct {
	comm *ibchan.Comm
	hold ibchan.Hold
	err  error
}

func (c *checker) release() {
	c.hold.Release()
	c.err = nil
}

// holds reports whether a window is still open, and keeps it so. A nil window is.
func (c *checker) holds(w *channel.Window) bool {
	return c.hold.Add(c.comm, ibchan.Registered(w, 0, 0, ibchan.Uint8)) == nil
}

// note keeps what is wrong with a buffer, if anything is.
func (c *checker) note(name string, err error) {
	if c.err == nil && err != nil {
		c.err = fmt.Errorf("%s: %w", name, err)
	}
}

func (c *checker) refuse(name, format string, args ...any) { c.note(name, fmt.Errorf(format, args...)) }

// apart refuses two outputs that share memory.
func (c *checker) apart(name string, b ibchan.Buffer, otherName string, other ibchan.Buffer) {
	if b.Overlaps(other) {
		c.refuse(name, "it overlaps %s", otherName)
	}
}

func (c *checker) exactly(name string, b ibchan.Buffer, t ibchan.DataType, count int) {
	c.note(name, custom.CheckType(b, t))
	c.note(name, c.hold.Check(c.comm, b))
	if b.Len() != count*t.Size() {
		c.refuse(name, "it has %d bytes, and must have %d elements of %v", b.Len(), count, t)
	}
}

// rows returns how many rows of so many elements b has.
func (c *checker) rows(name string, b ibchan.Buffer, t ibchan.DataType, elements, most int) int {
	c.note(name, custom.CheckType(b, t))
	return c.rowsOfBytes(name, b, elements*t.Size(), most)
}

func (c *checker) rowsOfBytes(name string, b ibchan.Buffer, rowBytes, most int) int {
	c.note(name, c.hold.Check(c.comm, b))
	rows := b.Len() / rowBytes
	if b.Len()%rowBytes != 0 {
		c.refuse(name, "its %d bytes are not whole rows of %d", b.Len(), rowBytes)
	}
	if rows > most {
		c.refuse(name, "it has %d rows, and may have up to %d", rows, most)
	}
	return rows
}

// aligned is for a buffer that kernels compute on, a word at a time.
func (c *checker) aligned(name string, b ibchan.Buffer) {
	c.note(name, custom.CheckAlignment(b, wordBytes))
}
