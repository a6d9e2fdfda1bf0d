package ibchan

import (
	"fmt"
	"strings"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/layout"
	"github.com/ibchan/ibchan/internal/quick"
)

// A DataType is the type of a buffer's elements.
type DataType uint8

// The data types.
const (
	Int8 DataType = iota + 1
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	BFloat16
	Float32
	Float64
)

var dataTypes = [...]struct {
	name, alias string
	size        int
}{
	Int8: {"int8", "char", 1}, Uint8: {"uint8", "byte", 1},
	Int32: {"int32", "int", 4}, Uint32: {"uint32", "", 4},
	Int64: {"int64", "", 8}, Uint64: {"uint64", "", 8},
	Float16: {"float16", "half", 2}, BFloat16: {"bfloat16", "", 2},
	Float32: {"float32", "float", 4}, Float64: {"float64", "double", 8},
}

// Size returns the bytes in an element, or 0 if t is not a data type.
func (t DataType) Size() int {
	if int(t) >= len(dataTypes) {
		return 0
	}
	return dataTypes[t].size
}

func (t DataType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("DataType(%d)", uint8(t))
	}
	return dataTypes[t].name
}

// ParseDataType returns the type that String or NCCL calls name.
func ParseDataType(name string) (DataType, error) {
	var names []string
	for t := Int8; t <= Float64; t++ {
		if name == dataTypes[t].name || name != "" && name == dataTypes[t].alias {
			return t, nil
		}
		names = append(names, t.String())
	}
	return 0, fault.New(ErrInvalid, "unknown data type %q; there are %s", name, strings.Join(names, ", "))
}

// Float16Bits holds a [Float16], for which Go has no arithmetic.
type Float16Bits uint16

// BFloat16Bits holds a [BFloat16], for which Go has no arithmetic.
type BFloat16Bits uint16

// An Element is a Go type that has a [DataType].
type Element interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | Float16Bits | BFloat16Bits | float32 | float64
}

func typeOf[T Element]() DataType {
	switch any(T(0)).(type) {
	case int8:
		return Int8
	case uint8:
		return Uint8
	case int32:
		return Int32
	case uint32:
		return Uint32
	case int64:
		return Int64
	case uint64:
		return Uint64
	case Float16Bits:
		return Float16
	case BFloat16Bits:
		return BFloat16
	case float32:
		return Float32
	}
	return Float64
}

// A Buffer is a typed view of the caller's memory, on the host or a GPU. It owns
// nothing, and the call that it is given to checks it. The zero value is empty.
type Buffer struct {
	host  []byte
	ptr   gpu.Ptr
	bytes int
	typ   DataType
	onGPU bool
	// window is set if the buffer is registered.
	window *channel.Window
	offset int
}

// Host returns a view of s.
func Host[T Element](s []T) Buffer { return HostBytes(layout.AsBytes(s), typeOf[T]()) }

// HostBytes returns a view of b as elements of type t.
func HostBytes(b []byte, t DataType) Buffer { return Buffer{host: b, bytes: len(b), typ: t} }

// Device returns a view of count elements of GPU memory.
func Device[T Element](p gpu.Ptr, count int) Buffer {
	bytes := count * layout.SizeOf[T]()
	if bytes/layout.SizeOf[T]() != count {
		bytes = -1
	}
	return DeviceBytes(p, bytes, typeOf[T]())
}

// DeviceBytes returns a view of n bytes of GPU memory as elements of type t.
func DeviceBytes(p gpu.Ptr, n int, t DataType) Buffer {
	return Buffer{ptr: p, bytes: n, typ: t, onGPU: true}
}

// Registered returns a view of n bytes at an offset in this rank's part of a window,
// as elements of type t. Collectives can then do without staging, if all ranks pass
// the same window and offset for the larger buffer.
func Registered(w *channel.Window, offset, n int, t DataType) Buffer {
	b := Buffer{bytes: -1, typ: t, window: w, offset: offset}
	if w == nil || offset < 0 || n < 0 || n > w.Len()-offset {
		return b
	}
	if host := w.Bytes(); host != nil {
		b.bytes, b.host = n, host[offset:][:n]
	} else {
		b.bytes, b.ptr, b.onGPU = n, w.Span().Ptr+gpu.Ptr(offset), true
	}
	return b
}

// Window returns the window of a registered buffer and its offset there, or nil.
func (b Buffer) Window() (w *channel.Window, offset int) { return b.window, b.offset }

// Slice returns a view of count elements from the first'th. If b lacks any of them,
// calls refuse the result.
func (b Buffer) Slice(first, count int) Buffer {
	width := max(b.Type().Size(), 1)
	if first < 0 || count < 0 || b.bytes < 0 || count > quick.Div(b.bytes, width)-first {
		return Buffer{bytes: -1, typ: b.typ}
	}
	start := first * width
	if b.bytes, b.offset = count*width, b.offset+start; b.onGPU {
		b.ptr += gpu.Ptr(start)
	} else {
		b.host = b.host[start:][:b.bytes]
	}
	return b
}

// Type returns the type of the elements.
func (b Buffer) Type() DataType {
	if b.typ == 0 && b.bytes == 0 {
		return Uint8
	}
	return b.typ
}

// Len returns the size in bytes.
func (b Buffer) Len() int { return b.bytes }

// Memory returns the kind of memory that the buffer is said to be in.
func (b Buffer) Memory() Memory {
	if b.onGPU {
		return GPUMemory
	}
	return HostMemory
}

// Bytes returns a host buffer's memory.
func (b Buffer) Bytes() []byte { return b.host }

// Ptr returns a GPU buffer's address.
func (b Buffer) Ptr() gpu.Ptr { return b.ptr }
