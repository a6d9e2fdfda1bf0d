package transfer

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/cma"
	"github.com/ibchan/ibchan/internal/cudaspan"
	"github.com/ibchan/ibchan/internal/site"
	"github.com/ibchan/ibchan/nvl"
)

// This file has the paths within a host, on which the peer's goroutine makes the copy.

// A part that the CPU copies has at most so many runs and bytes.
const copyRuns, copyBytes = 256, 1 << 20

func thisHost(segments string) *host {
	// With no boot id, ID is empty, and no peer counts as local.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	h := &host{ID: strings.TrimSpace(string(boot)), Process: cma.Self(), Segments: segments}
	if h.ID != "" {
		h.ID += site.Get("IBCHAN_HOSTID")
	}
	return h
}

// direct has at most one of mapped and process.
type direct struct {
	mapped  *memory
	unmap   func() error
	process *os.Process
}

// scratch is the lists that a peer's goroutine hands to NICs and to the kernel.
type scratch struct {
	work        []ib.WorkRequest
	completions [16]ib.Completion
	near        []unix.Iovec
	far         []unix.RemoteIovec
}

// reach finds a path within the host. Having none is no error, since the NIC remains.
func (r *Remote) reach(ctx context.Context) error {
	p := r.peer
	limited, cancel := context.WithTimeout(ctx, p.e.cfg.Timeout)
	defer cancel()
	defer context.AfterFunc(p.alive, cancel)()
	var err error
	switch {
	case r.grant.OnGPU:
		err = r.mapGPU(limited)
	case r.grant.Export != nil:
		if err = r.mapHost(limited); err == nil {
			break
		}
		fallthrough
	default:
		r.process, err = p.findProcess()
	}
	if err != nil {
		p.e.cfg.Logger.Info("reaching a region on this host through a NIC", "peer", p.addr, "reason", err)
	}
	return context.Cause(ctx)
}

func (r *Remote) mapHost(ctx context.Context) error {
	p, x := r.peer, r.grant.Export
	segment, err := nvl.Map(ctx, p.host.Segments, p.e.cfg.Secret, x.Keys[0], nil)
	if err != nil {
		return err
	}
	if segment.Len() != x.Bytes {
		return errors.Join(errors.New("the peer's memory has another size than it said"), segment.Close())
	}
	r.mapped, r.unmap = &memory{bytes: segment.Bytes()[x.Offset:][:r.Len()]}, segment.Close
	return nil
}

func (d *direct) leave() error {
	if d.mapped != nil {
		d.mapped.copier.Wait()
	}
	switch {
	case d.unmap != nil:
		return d.unmap()
	case d.process != nil:
		return d.process.Release()
	}
	return nil
}

// serves reports whether requests with this local region need no NIC.
func (d *direct) serves(local *Region) bool {
	return d.mapped != nil || d.process != nil && !local.onGPU()
}

func (p *Peer) copyPart(pt part) {
	if !p.take(&pt, &p.copies, copyRuns, copyBytes, copyBytes) {
		return
	}
	mapped := pt.remote.mapped
	if mapped == nil {
		pt.endPart(p.copyAcross(pt.Request))
		return
	}
	var err error
	for i := 0; i < len(p.runs) && err == nil; i++ {
		r := p.runs[i]
		if pt.op == ib.Write {
			err = copyRun(mapped, r.remote, &pt.local.memory, r.local, r.n)
		} else {
			err = copyRun(&pt.local.memory, r.local, mapped, r.remote, r.n)
		}
	}
	pt.endPart(err)
}

func copyRun(dst *memory, to int, src *memory, from, n int) error {
	switch {
	case dst.onGPU():
		return dst.copier.Write(cudaspan.Of(dst.span.Slice(to, n)), src.bytes[from:][:n])
	case src.onGPU():
		return src.copier.Read(dst.bytes[to:][:n], cudaspan.Of(src.span.Slice(from, n)))
	}
	copy(dst.bytes[to:][:n], src.bytes[from:])
	return nil
}

// findProcess returns the peer's process if the kernel lets this one reach its memory, which takes the right to trace it.
func (p *Peer) findProcess() (*os.Process, error) {
	// The handle comes first, so the probe shows that it is the peer's.
	process, err := os.FindProcess(p.host.Process.PID)
	if err != nil {
		return nil, err
	}
	if _, err := cma.Open(p.host.Process); err != nil {
		return nil, errors.Join(err, process.Release())
	}
	return process, nil
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: &b[0]}
	v.SetLen(len(b))
	return v
}

func (p *Peer) copyAcross(q *Request) error {
	p.near, p.far = p.near[:0], p.far[:0]
	want := 0
	for _, r := range p.runs {
		p.near = append(p.near, iovec(q.local.bytes[r.local:][:r.n]))
		p.far = append(p.far, unix.RemoteIovec{Base: uintptr(q.remote.grant.Addr) + uintptr(r.remote), Len: r.n})
		want += r.n
	}
	defer clear(p.near) // Keep no pointer into memory that may be unmapped.
	move := unix.ProcessVMWritev
	if q.op == ib.Read {
		move = unix.ProcessVMReadv
	}
	// The call names the process by its id, which passes to another once the peer has died. The signal goes by a pidfd.
	n, err := 0, q.remote.process.Signal(unix.Signal(0))
	if err == nil {
		n, err = move(p.host.Process.PID, p.near, p.far, 0)
	}
	switch {
	case errors.Is(err, os.ErrProcessDone) || errors.Is(err, unix.ESRCH):
		p.disconnect(errors.New("its process has ended"))
		return context.Cause(p.alive)
	case err == nil && n < want:
		err = unix.EFAULT
	case err == nil:
		return nil
	}
	return fmt.Errorf("copying between the processes: %w", err)
}
