package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/nccl"
)

// An ncclPeer is NCCL's communicators, one for each limit on its blocks, or the one of ibchan's C library.
type ncclPeer struct {
	name    string
	ours    *ibchan.Comm
	timeout time.Duration
	lib     *nccl.Library
	stuck   bool // A call never returned, so the GPU may still be busy.

	// mu guards what watched calls add to and their watcher reads. Whichever of close and abort
	// takes those ends them.
	mu      sync.Mutex
	comms   []*nccl.Comm
	buffers []gpu.Ptr
}

const abortTime = 5 * time.Second

func (r *runner) newNCCLPeer(name string, lib *nccl.Library) *ncclPeer {
	return &ncclPeer{name: name, ours: r.comm, timeout: cmp.Or(r.Timeout, defaultTimeout), lib: lib}
}

// inPlaceInNCCL leaves out all-to-all, whose grouped receives would overwrite what has yet to be sent.
func (r *runner) inPlaceInNCCL(b *blockwise) bool { return r.Collective != AllToAll && r.inPlace(b) }

func (r *runner) enterNCCL(ctx context.Context, stream gpu.Stream) ([]*entrant, error) {
	lib, err := nccl.Open()
	if err != nil {
		return nil, err
	}
	p := r.newNCCLPeer("NCCL", lib)
	r.peer = p
	for _, limit := range r.limits {
		if err := p.connect(ctx, limit); err != nil {
			return nil, err
		}
	}
	r.report.Peer, r.report.PeerEnv = "NCCL "+lib.Version.String(), variables("NCCL_")
	r.report.PeerRegistered = r.Registered
	b, err := r.workload(func(n int) (store, error) {
		s, registered, err := p.newWindow(ctx, n)
		r.report.PeerRegistered = r.report.PeerRegistered && registered
		return s, err
	})
	if err != nil {
		return nil, err
	}
	inPlace := r.inPlaceInNCCL(b)
	var entrants []*entrant
	for i, comm := range p.connected() {
		for _, name := range r.peerSettings() {
			run := ncclSide(comm, b, stream.Handle(), nccl.Algorithm(slices.Index(settings, name)))
			entrants = append(entrants, &entrant{work: b, timed: run, checked: run, inPlace: inPlace, setting: name, blocks: r.limits[i].String()})
		}
	}
	return entrants, nil
}

// do runs f under watch, with the device's context current.
func (p *ncclPeer) do(ctx context.Context, f func() error) error {
	return p.watch(ctx, func() error { return p.ours.Device().Do(f) })
}

func (p *ncclPeer) connect(ctx context.Context, limit blockLimit) error {
	id, err := p.lib.SharedID(ctx, p.ours)
	if err != nil {
		return err
	}
	connect := p.lib.ConnectUpTo
	if limit.exact {
		connect = p.lib.Connect
	}
	return p.do(ctx, func() error {
		comm, err := connect(id, p.ours.Rank(), p.ours.Size(), limit.most)
		if err != nil {
			return err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.comms = append(p.comms, comm)
		return nil
	})
}

func (p *ncclPeer) connected() []*nccl.Comm {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.comms
}

// newWindow allocates a buffer of NCCL's own, and reports whether all communicators registered it.
func (p *ncclPeer) newWindow(ctx context.Context, n int) (store, bool, error) {
	var data gpu.Ptr
	all := true
	if err := p.do(ctx, func() (err error) {
		if data, err = p.lib.Alloc(n); err != nil {
			return err
		}
		p.mu.Lock()
		p.buffers = append(p.buffers, data)
		p.mu.Unlock()
		for _, comm := range p.connected() {
			registered, err := comm.Register(data, n)
			if err != nil {
				return err
			}
			all = all && registered
		}
		return nil
	}); err != nil {
		return nil, false, err
	}
	return deviceStore(data, n), all, nil
}

// ncclSide runs NCCL on the stream that ibchan uses. Call it under watch.
func ncclSide(comm *nccl.Comm, b *blockwise, stream gpu.StreamHandle, algorithm nccl.Algorithm) side {
	if b.nccl == 0 {
		return sendRecvSide(comm, b, stream)
	}
	return func(ctx context.Context, s shape, n int) (time.Duration, error) {
		call := nccl.Call{
			Count: b.count(s), Type: nccl.Types[string(typeName(s.typ))], Op: nccl.Ops[string(opNames[s.op])],
			Root: b.root, Stream: stream, Algorithm: algorithm,
		}
		return sideOf(b, comm, ncclGroup, func(_ context.Context, comm *nccl.Comm, a arguments) error {
			call.Dst, call.Src = a.dst.Ptr(), a.src.Ptr()
			return comm.Run(b.nccl, call)
		})(ctx, s, n)
	}
}

func ncclGroup(comm *nccl.Comm, _ context.Context, calls func(*nccl.Comm) error) error { //nolint:revive // It has the shape of Group.Batch.
	return comm.Group(calls)
}

func sendRecvSide(comm *nccl.Comm, b *blockwise, stream gpu.StreamHandle) side {
	messages := b.messages(b.seat)
	transfers, offsets := make([]nccl.Transfer, len(messages)), make([]gpu.Ptr, len(messages))
	return func(ctx context.Context, s shape, n int) (time.Duration, error) {
		counts, t := b.counts(s), nccl.Types[string(typeName(s.typ))]
		for i, m := range messages {
			blocks := counts.inputs
			if m.receives {
				blocks = counts.outputs
			}
			transfers[i] = nccl.Transfer{Count: blocks[m.block], Peer: m.peer, Receives: m.receives}
			offsets[i] = gpu.Ptr(sum(blocks[:m.block]) * s.typ.Size())
		}
		return sideOf(b, comm, ncclGroup, func(_ context.Context, comm *nccl.Comm, a arguments) error {
			for i, m := range messages {
				data := a.src.Ptr()
				if m.receives {
					data = a.dst.Ptr()
				}
				transfers[i].Data = data + offsets[i]
			}
			return comm.SendRecv(transfers, t, stream)
		})(ctx, s, n)
	}
}

func (p *ncclPeer) watch(ctx context.Context, f func() error) error {
	late := fmt.Errorf("%s did not finish in %v: raise the timeout, or set NCCL_DEBUG=WARN to hear its side", p.name, p.timeout)
	running, err := oversee(ctx, f, p.timeout, late, func() (err error) {
		for _, comm := range p.connected() {
			err = errors.Join(err, comm.Err())
		}
		return errors.Join(err, p.ours.Err())
	})
	if running != nil {
		p.ours.Abort(err) // NCCL's abort may wait for the other ranks to do the same.
		if !p.abort() {
			p.await(running)
		}
	}
	return err
}

// take returns what has yet to be ended, which watch then leaves alone.
func (p *ncclPeer) take() (comms []*nccl.Comm, buffers []gpu.Ptr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	comms, buffers = p.comms, p.buffers
	p.comms, p.buffers = nil, nil
	return comms, buffers
}

func (p *ncclPeer) free(buffers []gpu.Ptr) (err error) {
	for _, data := range buffers {
		err = errors.Join(err, p.lib.Free(data))
	}
	return err
}

func (p *ncclPeer) abort() (stuck bool) {
	comms, buffers := p.take()
	if comms == nil {
		return p.stuck
	}
	device, done := p.ours.Device(), make(chan error, 1)
	go func() {
		// An abort frees memory, and so may wait for the kernel that only another's abort ends.
		var aborts sync.WaitGroup
		errs := make([]error, len(comms))
		for i, comm := range comms {
			aborts.Go(func() { errs[i] = device.Do(comm.Abort) })
		}
		aborts.Wait()
		done <- errors.Join(errors.Join(errs...), device.Do(func() error { return p.free(buffers) }))
	}()
	p.await(done)
	return p.stuck
}

func (p *ncclPeer) await(done <-chan error) {
	select {
	case <-done: // The failure that led here matters more.
	case <-time.After(abortTime):
		p.stuck = true
	}
}

func (p *ncclPeer) close(ctx context.Context) error {
	comms, buffers := p.take()
	return p.do(ctx, func() (err error) {
		for _, comm := range comms {
			err = errors.Join(err, comm.Close())
		}
		return errors.Join(err, p.free(buffers))
	})
}
