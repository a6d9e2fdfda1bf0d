package ibchan

import (
	"errors"
	"fmt"
	"math"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/memrange"
	"github.com/ibchan/ibchan/internal/quick"
)

// A Buffer is a typed view of the caller's memory, on the host or a GPU. It owns
// nothing, and the call that it is given to checks it. That call has the memory until it
// returns or, on a GPU, until its kernel has ended. A call refuses memory of a window or
// of package gpu that has been closed. A Buffer never changes, so goroutines may share it.
// The zero value is empty.
type Buffer struct {
	// The compiler keeps up to four words in registers. With more, a small call
	// spends a third of its time copying buffers.
	host *byte
	// window is set if the buffer is registered.
	window *channel.Window
	// at is the address of GPU memory, and otherwise the offset in the window.
	at   int64
	form form
}

// A form is a length in bytes, whether they are on a GPU, and a type.
type form int64

const (
	onGPU       form = 1 << 8
	lengthShift      = 9
)

// withLength makes the length -1 if n is negative or too large.
func (f form) withLength(n int) form {
	if n < 0 || n > math.MaxInt64>>lengthShift {
		n = -1
	}
	return form(n)<<lengthShift | f&(1<<lengthShift-1)
}

// Host returns a view of s.
func Host[T Element](s []T) Buffer { return HostBytes(abi.AsBytes(s), typeOf[T]()) }

// HostBytes returns a view of b as elements of type t.
func HostBytes(b []byte, t DataType) Buffer {
	return Buffer{host: abi.First(b), form: form(t).withLength(len(b))}
}

// GPU returns a view of count elements of GPU memory, or of any other that kernels can
// access, as [gpu.Device.Check] lists.
func GPU[T Element](p gpu.Ptr, count int) Buffer {
	bytes := count * abi.SizeOf[T]()
	if bytes/abi.SizeOf[T]() != count {
		bytes = -1
	}
	return GPUBytes(p, bytes, typeOf[T]())
}

// GPUBytes returns a view of n bytes of GPU memory as elements of type t.
func GPUBytes(p gpu.Ptr, n int, t DataType) Buffer {
	return Buffer{at: int64(p), form: (form(t) | onGPU).withLength(n)}
}

// Registered returns a view of n bytes at an offset in this rank's part of a window,
// as elements of type t. Collectives can then do without staging, if all ranks pass
// the same window and offset for the larger buffer.
func Registered(w *channel.Window, offset, n int, t DataType) Buffer {
	b := Buffer{window: w, at: int64(offset), form: form(t).withLength(-1)}
	if w == nil || offset < 0 || n < 0 || n > w.Len()-offset {
		return b
	}
	if host := w.Bytes(); host != nil {
		b.host = abi.First(host[offset:][:n])
	} else {
		b.at, b.form = b.at+int64(w.Span().Ptr), b.form|onGPU
	}
	b.form = b.form.withLength(n)
	if stateOf(w).Unshared {
		b.window = nil // Collectives stage it, as they do any other GPU memory.
	}
	return b
}

// Window returns the window of a registered buffer, and the buffer's offset there.
// It returns nil for any other buffer.
func (b Buffer) Window() (w *channel.Window, offset int) {
	switch {
	case b.window == nil:
		return nil, 0
	case b.form&onGPU != 0:
		return b.window, int(b.Ptr() - stateOf(b.window).GPU.Ptr)
	}
	return b.window, int(b.at)
}

// Slice returns a view of count elements from the first'th. If b lacks any of them,
// calls refuse the result.
func (b Buffer) Slice(first, count int) Buffer {
	width := max(b.Type().Size(), 1)
	if first < 0 || count < 0 || b.Len() < 0 || count > quick.Div(b.Len(), width)-first {
		return Buffer{form: (b.form &^ onGPU).withLength(-1)}
	}
	if b.host != nil {
		b.host = abi.First(b.Bytes()[first*width:])
	}
	b.at, b.form = b.at+int64(first*width), b.form.withLength(count*width)
	return b
}

// Type returns the type of the elements.
func (b Buffer) Type() DataType {
	if b.form&^onGPU == 0 {
		return Uint8
	}
	return DataType(b.form)
}

// Len returns the size in bytes. It is negative if the view is invalid.
func (b Buffer) Len() int { return int(b.form >> lengthShift) }

// Memory returns the kind of memory that the buffer is said to be in.
func (b Buffer) Memory() Memory {
	if b.form&onGPU != 0 {
		return GPUMemory
	}
	return HostMemory
}

// Bytes returns a host buffer's memory.
func (b Buffer) Bytes() []byte {
	if b.host == nil {
		return nil
	}
	return abi.From(b.host, b.Len())
}

// Overlaps reports whether the two share a byte.
func (b Buffer) Overlaps(other Buffer) bool {
	return b.Memory() == other.Memory() && b.addresses().Overlaps(other.addresses())
}

func (b Buffer) addresses() memrange.Range {
	if b.host != nil {
		return memrange.Of(abi.Addr(b.Bytes()), b.Len())
	}
	return memrange.Of(b.Ptr(), max(b.Len(), 0))
}

// Validate says why calls on c would refuse the view: it is not whole, aligned elements in c's kind of
// memory. It does not look at the memory itself, as [Hold.Check] does.
func (b Buffer) Validate(c *Comm) error {
	width, onGPU := b.Type().Size(), c.Device() != nil
	w, offset := b.Window()
	switch {
	case width == 0:
		return fmt.Errorf("unknown data type %v", b.Type())
	case w != nil && b.Len() < 0:
		return fmt.Errorf("at offset %d it does not fit its window of %d bytes", offset, w.Len())
	case b.Len() < 0:
		return errors.New("the length is negative or too large")
	case quick.Mod(b.Len(), width) != 0:
		return fmt.Errorf("%d bytes are not whole elements of %v", b.Len(), b.Type())
	case b.Len() == 0:
		return nil
	case !onGPU && b.Memory() != HostMemory:
		return errors.New("it is given as GPU memory, but the communicator uses host memory")
	case onGPU && b.Memory() != GPUMemory:
		return errors.New("it is host memory, but the communicator uses GPU memory")
	case onGPU && quick.Mod(int(b.Ptr()), width) != 0:
		return fmt.Errorf("address %#x is not aligned for %v", uint64(b.Ptr()), b.Type())
	}
	return nil
}

// Ptr returns a GPU buffer's address.
func (b Buffer) Ptr() gpu.Ptr {
	if b.form&onGPU == 0 {
		return 0
	}
	return gpu.Ptr(b.at)
}
