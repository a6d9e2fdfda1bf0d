package cuda

import (
	_ "embed"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
)

//go:embed fetch.ptx
var fetchPTX []byte

// fetchPatience is how long a copy may take before it counts as held up. One of bounceBytes takes under 0.1 ms.
const fetchPatience = 10 * time.Millisecond

// A legacyReader reads memory that belongs to the primary context, such as that of cuMemAlloc.
//
// Every copy out of such memory takes that context's lock, whichever context's stream or graph it is in. A kernel of the
// second context does not, but it waits for a time slice, 2.2 ms on an H200, and takes the GPU from the program. So the
// reader tries a copy first, and launches the kernel if that is held up. The driver cannot cancel the copy,
// which later fills a bounce buffer that nobody reads.
type legacyReader struct {
	primary chan copyStream
	kernel  cuFunction
	spare   atomic.Pointer[fetch]
	// Both count the copies that are still held up.
	abandoned sync.WaitGroup
	heldUp    atomic.Int32
}

// newLegacyReader needs the device's isolated copier, and the lock that guards it.
func (d *Device) newLegacyReader(p *primary) (_ *legacyReader, err error) {
	if d.fetchKernel == 0 {
		l := <-d.isolated.streams
		d.fetchKernel, err = loadFetchKernel(l, d.props.SharedBytes)
		d.isolated.streams <- l
	}
	if err != nil {
		return nil, fmt.Errorf("gpu: loading a kernel in the second CUDA context of GPU %d: %w", d.ordinal, err)
	}
	return &legacyReader{primary: p.copier.streams, kernel: d.fetchKernel}, nil
}

func loadFetchKernel(l copyStream, sharedBytes int) (cuFunction, error) {
	module, err := l.context.load(fetchPTX)
	if err != nil {
		return 0, err
	}
	kernel, err := l.context.function(module, "fetch_bytes", sharedBytes)
	if err != nil {
		return 0, err
	}
	// The kernel runs once, so that what the driver sets up lazily is set up now.
	if err := l.fetchByKernel(kernel, l.bounce, 1); err != nil {
		return 0, err
	}
	return kernel, nil
}

// read is given a stream of the second context.
func (r *legacyReader) read(l copyStream, dst []byte, src Ptr) error {
	for at := 0; at < len(dst); at += bounceBytes {
		part, from := dst[at:min(at+bounceBytes, len(dst))], src+Ptr(at)
		done, err := r.tryCopy(part, from)
		if !done {
			err = l.fetchByKernel(r.kernel, from, len(part))
			copy(part, l.bounceBuffer())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// tryCopy returns false, and leaves dst alone for good, if the primary context is held up.
func (r *legacyReader) tryCopy(dst []byte, src Ptr) (done bool, _ error) {
	if r.heldUp.Load() > 0 {
		return false, nil
	}
	f := r.spare.Swap(nil)
	if f == nil {
		f = r.newFetch()
	}
	f.src, f.n = src, len(dst)
	f.timer.Reset(fetchPatience)
	go f.run()
	select {
	case err := <-f.ended:
		f.timer.Stop()
		copy(dst, f.stream.bounceBuffer())
		r.release(f)
		return true, err
	case <-f.timer.C:
		r.heldUp.Add(1)
		r.abandoned.Go(func() {
			<-f.ended // The kernel's result has replaced this one.
			r.release(f)
			r.heldUp.Add(-1)
		})
		return false, nil
	}
}

// A fetch is a copy into a bounce buffer, on a goroutine that can be left behind.
type fetch struct {
	src Ptr
	n   int
	// run takes a stream, copies, and reports to ended. It is a field so that starting it allocates nothing.
	run    func()
	stream copyStream
	ended  chan error
	timer  *time.Timer
}

func (r *legacyReader) newFetch() *fetch {
	f := &fetch{ended: make(chan error, 1), timer: time.NewTimer(fetchPatience)}
	f.run = func() {
		f.stream = <-r.primary
		f.ended <- f.stream.fetch(f.src, f.n)
	}
	return f
}

func (r *legacyReader) release(f *fetch) {
	r.primary <- f.stream
	r.spare.Store(f)
}

func (l copyStream) bounceBuffer() []byte { return abi.Bytes(uint64(l.bounce), bounceBytes) }
