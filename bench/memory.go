package bench

import (
	"bytes"
	"context"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// A store is memory of which it gives a view, with elements of any type.
type store func(ibchan.DataType) ibchan.Buffer

func deviceStore(p gpu.Ptr, n int) store {
	return func(t ibchan.DataType) ibchan.Buffer { return ibchan.GPUBytes(p, n, t) }
}

func windowStore(w *channel.Window) store {
	return func(t ibchan.DataType) ibchan.Buffer { return ibchan.Registered(w, 0, w.Len(), t) }
}

// upload copies data to the start of a buffer in comm's kind of memory.
func upload(comm *ibchan.Comm, b ibchan.Buffer, data []byte) error {
	if comm.Device() == nil {
		copy(b.Bytes(), data)
		return nil
	}
	return gpu.Span{Device: comm.Device(), Ptr: b.Ptr(), Len: b.Len()}.Write(data)
}

// download returns what such a buffer holds. The result may be the buffer itself.
func download(comm *ibchan.Comm, b ibchan.Buffer) ([]byte, error) {
	if comm.Device() == nil {
		return b.Bytes(), nil
	}
	data := make([]byte, b.Len())
	return data, gpu.Span{Device: comm.Device(), Ptr: b.Ptr(), Len: b.Len()}.Read(data)
}

// A memory is where a rank's buffers live, and the processor that works on them.
type memory interface {
	alloc(n int) (store, error)
	// use makes p the pattern of fill and compare.
	use(p pattern) error
	// fill repeats a table over b, starting from the element at phase.
	fill(b ibchan.Buffer, t table, phase int) error
	// compare counts the elements of b that differ from the expected table: in their
	// sign, or by more than ulps units in the last place.
	compare(b ibchan.Buffer, phase int, ulps uint64) (int, error)
	// time calls start, waits for what it queued, and returns how long both took.
	time(ctx context.Context, start func() error) (time.Duration, error)
	close() error
}

type hostMemory struct{ pattern pattern }

func (*hostMemory) alloc(n int) (store, error) {
	b := make([]byte, n)
	return func(t ibchan.DataType) ibchan.Buffer { return ibchan.HostBytes(b, t) }, nil
}

func (m *hostMemory) use(p pattern) error {
	m.pattern = p
	return nil
}

func (m *hostMemory) fill(b ibchan.Buffer, t table, phase int) error {
	all := m.pattern[t]
	for dst, src := b.Bytes(), all[len(all)/period*phase:]; len(dst) > 0; src = all {
		dst = dst[copy(dst, src):]
	}
	return nil
}

func (m *hostMemory) compare(b ibchan.Buffer, phase int, ulps uint64) (wrong int, err error) {
	all := m.pattern[expected]
	size := len(all) / period
	for got, want := b.Bytes(), all[size*phase:]; len(got) > 0; want = all {
		n := min(len(got), len(want))
		if !bytes.Equal(got[:n], want[:n]) {
			for i := 0; i < n; i += size {
				if !within(ulps, got[i:i+size], want[i:i+size]) {
					wrong++
				}
			}
		}
		got = got[n:]
	}
	return wrong, nil
}

// within compares two elements. Floats of one sign are in the order of their bits.
func within(ulps uint64, a, b []byte) bool {
	var x, y uint64
	for i := range a {
		x, y = x|uint64(a[i])<<(8*i), y|uint64(b[i])<<(8*i)
	}
	return (x^y)>>(8*len(a)-1) == 0 && max(x, y)-min(x, y) <= ulps
}

func (*hostMemory) time(_ context.Context, start func() error) (time.Duration, error) {
	begin := time.Now()
	err := start()
	return time.Since(begin), err
}

func (*hostMemory) close() error { return nil }
