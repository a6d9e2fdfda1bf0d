package transfer

import (
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/wait"
)

// This file copies between mapped GPUs. The driver takes microseconds for each copy, so one kernel makes thousands.
//
// The driver blocks every launch while a thread frees memory or loads a module. That thread waits for all streams, and so
// perhaps for one that a request holds. So a launch is made on a goroutine of its own, and if it is blocked, the NIC takes over.

const (
	launchRuns = 4096
	// A block of so many threads has all the loads of its run in flight at once.
	gpuRunBytes = 32 << 10
	runThreads  = 256
	// launchPatience is how long the driver may take over a launch before that counts as blocked.
	launchPatience = 100 * time.Millisecond
)

// A launch is one kernel's list of runs, and the parts that those belong to. A peer has two, so that
// it can fill one while the other runs.
type launch struct {
	stream cuda.Stream
	memory *cuda.Private // nil until a GPU is mapped
	// call launches the kernel, and reports to called. It is a field so that starting it allocates nothing.
	call   func()
	called chan error

	// runs is zero unless the list is in use.
	runs  int
	parts []part
	began time.Time
	// calling says that the driver has yet to return, and withdrawn that the runs have been emptied meanwhile.
	calling, withdrawn bool
}

// openLaunches comes before any request, since the driver's calls might wait for a stream that a request holds.
func (p *Peer) openLaunches() (err error) {
	device := (*cuda.Device)(p.e.cfg.GPU)
	for i := 0; i < len(p.launches) && err == nil; i++ {
		l := &p.launches[i]
		l.called = make(chan error, 1)
		l.call = func() {
			at := abi.Addr(l.memory.Host)
			l.called <- p.e.kernels.copyRuns.Launch(cuda.Launch{Blocks: l.runs, Threads: runThreads, Stream: l.stream}, gpu.Arg(&at))
		}
		if l.stream, err = device.NewUrgentStream(); err == nil {
			l.memory, err = device.AllocPrivatePinned(launchRuns * abi.SizeOf[gpuRun]())
		}
	}
	return err
}

func (l *launch) list() *[launchRuns]gpuRun {
	return abi.At[[launchRuns]gpuRun](abi.Addr(l.memory.Host))
}

// copyOnGPU ends a launch whose kernel has ended, and starts the next.
func (p *Peer) copyOnGPU(l *launch) (moved bool) {
	if l.runs > 0 {
		moved = p.pollLaunch(l)
	}
	for l.withdrawn && p.gpuCopies.len() > 0 {
		p.sends.push(p.gpuCopies.pop())
	}
	if l.runs > 0 || p.gpuCopies.len() == 0 {
		return moved
	}
	p.fillLaunch(l)
	if l.runs > 0 {
		l.began, l.calling = time.Now(), true
		go l.call()
	}
	return true
}

// pollLaunch reports whether any parts have left the launch.
func (p *Peer) pollLaunch(l *launch) (moved bool) {
	var err error
	select {
	case err = <-l.called:
		l.calling = false
	default:
	}
	if l.calling && !l.withdrawn && time.Since(l.began) > launchPatience {
		l.withdraw()
	}
	if l.calling && !l.withdrawn {
		return false
	}
	if err == nil {
		var done bool
		if done, err = l.stream.Done(); !done && err == nil {
			return false
		}
	}
	moved = len(l.parts) > 0
	l.takeParts(func(pt part) {
		if l.withdrawn && err == nil {
			p.sends.push(pt)
		} else {
			pt.endPart(err)
		}
	})
	if !l.calling {
		l.runs, l.withdrawn = 0, false
	}
	return moved
}

// withdraw empties the runs of a launch, which the driver cannot cancel. If the stream is found idle after that, the
// kernel has ended or will copy nothing. The driver never blocks that query.
func (l *launch) withdraw() {
	for i := range l.runs {
		atomic.StoreUint64(&l.list()[i].bytes, 0)
	}
	l.withdrawn = true
}

func (p *Peer) fillLaunch(l *launch) {
	list := l.list()
	for l.runs < len(list) && p.gpuCopies.len() > 0 {
		pt, room := p.gpuCopies.pop(), len(list)-l.runs
		if !p.take(&pt, &p.gpuCopies, room, room*gpuRunBytes, gpuRunBytes) {
			continue
		}
		local, remote := pt.local.addr(), pt.remote.mapped.addr()
		for _, r := range p.runs {
			dst, src := remote+uint64(r.remote), local+uint64(r.local)
			if pt.op == ib.Read {
				dst, src = src, dst
			}
			list[l.runs] = gpuRun{dst: dst, src: src, bytes: uint64(r.n)}
			l.runs++
		}
		l.parts = append(l.parts, pt)
	}
}

func (l *launch) takeParts(f func(part)) {
	for _, pt := range l.parts {
		f(pt)
	}
	clear(l.parts)
	l.parts = l.parts[:0]
}

// finishLaunches waits until they have no parts. That is soon, since the kernel waits for nothing.
func (p *Peer) finishLaunches() {
	var backoff wait.Backoff
	for i := range p.launches {
		for l := &p.launches[i]; len(l.parts) > 0; backoff.Pause() {
			p.pollLaunch(l)
		}
	}
}

func (l *launch) close() {
	if l.calling {
		// The driver may be waiting for a stream that the caller will release only after Close.
		go func() {
			<-l.called
			l.calling = false
			l.close()
		}()
		return
	}
	if l.runs > 0 {
		_ = l.stream.Sync() // The kernel copies nothing, but reads the list.
	}
	_ = l.stream.Close() // It is idle, and nothing depends on its end.
	if l.memory != nil {
		_ = l.memory.Close() // It only becomes a spare.
	}
}
