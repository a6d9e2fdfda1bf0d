package cuda

import (
	"encoding/binary"
	"fmt"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/inuse"
)

const (
	copyStreamCount = 4
	bounceBytes     = 1 << 20
	scratchBytes    = 256 << 10
)

// A Copier copies between the host and a device's memory. The zero value uses the device's primary context.
//
// The program shares that context, and can hold up its copies until a running kernel ends, in two ways. While a thread
// frees memory or loads a module, the driver waits for the kernels and blocks the context's other calls. And work
// that waits for a kernel on several streams blocks all of the context's hardware queues. If the kernel
// is waiting for the copy, either is a deadlock. A copier from [Span.Isolate] has its own lock and queues.
type Copier struct {
	streams chan copyStream
	legacy  *legacyReader // nil unless the copier is isolated and the memory belongs to the primary context
}

// newCopier also returns scratchBytes of the device's memory, which are never freed, because freeing waits for running kernels.
func newCopier(context cuContext, isolated bool, undo *undoList) (_ Copier, scratch Ptr, _ error) {
	bounce, err := context.allocHost(copyStreamCount * bounceBytes)
	if err != nil {
		return Copier{}, 0, err
	}
	undo.add(func() error { return context.freeHost(bounce) })
	memory, err := context.alloc(scratchBytes)
	if err != nil {
		return Copier{}, 0, err
	}
	undo.add(func() error { return context.free(memory) })
	c := Copier{streams: make(chan copyStream, copyStreamCount)}
	for i := range copyStreamCount {
		l := copyStream{context: context, bounce: bounce + Ptr(i*bounceBytes), isolated: isolated}
		if l.stream, err = context.createStream(true); err != nil {
			return Copier{}, 0, err
		}
		undo.add(func() error { return context.destroyStream(l.stream) })
		// The stream is used once, so that what the driver sets up lazily is set up now.
		if err := l.copy(memory, memory, scratchBytes); err != nil {
			return Copier{}, 0, err
		}
		c.streams <- l
	}
	return c, memory, nil
}

// Isolate returns a copier for s in a second context, which the device keeps from the first call on. That takes about
// 260 MiB of an H100. Call [Copier.Wait] before s is freed.
func (s Span) Isolate() (Copier, error) {
	d := s.Device
	p, err := d.open()
	if err != nil {
		return Copier{}, err
	}
	d.isolating.Lock()
	defer d.isolating.Unlock()
	if d.isolated.streams == nil {
		// A failure is not remembered, since a full device may recover.
		if d.isolated, err = d.newIsolatedCopier(p); err != nil {
			return Copier{}, fmt.Errorf("gpu: copies that kernels wait for need a second CUDA context on GPU %d, "+
				"which takes about 260 MiB and, under MPS, a client's place: %w", d.ordinal, err)
		}
	}
	c := d.isolated
	if pieces := s.AppendPieces(nil); len(pieces) == 0 || pieces[0].Legacy {
		c.legacy, err = d.newLegacyReader(p)
	}
	return c, err
}

func (d *Device) newIsolatedCopier(p *primary) (c Copier, err error) {
	context, err := p.another(d.props.handle)
	if err != nil {
		return c, err
	}
	undo := undoList{context.destroy}
	defer undo.onFailure(&err)
	c, _, err = newCopier(context, true, &undo)
	return c, err
}

// Wait returns once the driver has no copy of c left. After a Read that the program has held up, that takes until the
// program's kernels end. No other method may run meanwhile.
func (c Copier) Wait() {
	if c.legacy != nil {
		c.legacy.abandoned.Wait()
	}
}

// Read copies the first len(dst) bytes of src to dst.
func (c Copier) Read(dst []byte, src Span) error {
	return c.run(src, Ptr(abi.Addr(dst)), len(dst), func(l copyStream) error {
		if c.legacy != nil {
			return c.legacy.read(l, dst, src.Ptr)
		}
		return l.read(dst, src.Ptr)
	})
}

// Write copies src to the start of dst. A kernel that polls dst meanwhile may see a part of a word.
func (c Copier) Write(dst Span, src []byte) error { return c.write(dst, src, false) }

// ReplaceWord changes the 64-bit word at dst from old to value. A kernel that polls it sees one or the other.
func (c Copier) ReplaceWord(dst Span, old, value uint64) error {
	var word [8]byte
	binary.LittleEndian.PutUint64(word[:], value)
	// It is quicker to write the halves apart, which is safe if the upper one stays the same.
	return c.write(dst, word[:], old>>32 != value>>32)
}

func (c Copier) write(dst Span, src []byte, whole bool) error {
	return c.run(dst, Ptr(abi.Addr(src)), len(src), func(l copyStream) error {
		l.legacy = c.legacy != nil
		return l.write(dst.Ptr, src, whole)
	})
}

// run makes a copy between the first n bytes of s and those at other, and keeps both from being freed.
func (c Copier) run(s Span, other Ptr, n int, move func(copyStream) error) error {
	return s.with(n, func(p *primary) error {
		theirs, err := inuse.At(uint64(other))
		if err != nil {
			return fmt.Errorf("the other end of the copy: %w", err)
		}
		defer theirs.Release()
		streams := c.streams
		if streams == nil {
			streams = p.copier.streams
		}
		l := <-streams
		defer func() { streams <- l }()
		return move(l)
	})
}
