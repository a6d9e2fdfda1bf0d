package transfer

import (
	"context"
	"errors"
	"os"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/cudaspan"
	"github.com/ibchan/ibchan/internal/fdpass"
)

// exportGPU lets peers on this host map the allocations that hold the region, if the driver can share them.
func (r *Region) exportGPU() error {
	e, device := r.e, (*cuda.Device)(r.span.Device)
	if e.segments == nil || r.access == 0 {
		return nil
	}
	pieces := cudaspan.Of(r.span).AppendPieces(nil)
	if len(pieces) == 0 {
		return nil
	}
	x := &export{Offset: int(cuda.Ptr(r.span.Ptr) - pieces[0].Base)}
	if pieces[0].Legacy {
		handle, _, err := device.Export(pieces[0])
		if err != nil {
			e.cfg.Logger.Info("peers cannot map a region", "reason", err)
			return nil
		}
		x.IPC, x.Bytes, r.export = &handle, pieces[0].Size, x
		return nil
	}
	r.export = x
	for _, piece := range pieces {
		key := e.lastKey.Add(1)
		x.Bytes, x.Keys = x.Bytes+piece.Size, append(x.Keys, key)
		err := (*fdpass.Server)(e.segments).Offer(key, func() (*os.File, fdpass.Reply, error) {
			_, f, err := device.Export(piece)
			return f, fdpass.Reply{Status: fdpass.GPU, Size: int64(piece.Size)}, err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *Remote) mapGPU(ctx context.Context) error {
	p, x, device := r.peer, r.grant.Export, r.peer.e.cfg.GPU
	if device == nil {
		return errors.New("this endpoint has no GPU")
	}
	if err := p.prepareGPU(); err != nil {
		return err
	}
	switch {
	case p.host.Process == p.e.host.Process && r.grant.GPU == device.UUID():
		// A process cannot open its own IPC handles, and has no need to.
		return r.useMapping(gpu.Ptr(r.grant.Addr))
	case x == nil:
		return errors.New("the driver cannot share that memory")
	}
	m, err := p.importGPU(ctx, x)
	if err != nil {
		return err
	}
	if err := r.useMapping(gpu.Ptr(m.Ptr) + gpu.Ptr(x.Offset)); err != nil {
		return errors.Join(err, m.CloseSoon())
	}
	r.unmap = m.CloseSoon
	return nil
}

func (r *Remote) useMapping(at gpu.Ptr) error {
	m, err := gpuMemory(gpu.Span{Device: r.peer.e.cfg.GPU, Ptr: at, Len: r.Len()})
	if err == nil {
		r.mapped = &m
	}
	return err
}

func (p *Peer) importGPU(ctx context.Context, x *export) (*cuda.Import, error) {
	device := (*cuda.Device)(p.e.cfg.GPU)
	if x.IPC != nil {
		return device.OpenIPC(*x.IPC)
	}
	m, err := device.Reserve(x.Bytes)
	if err != nil {
		return nil, err
	}
	left := x.Bytes
	for _, key := range x.Keys {
		piece, f, err := fdpass.Fetch(ctx, p.host.Segments, p.e.cfg.Secret, key)
		if err == nil {
			err = errors.Join(m.Append(f, int(piece.Size)), f.Close())
		}
		if err != nil {
			return nil, errors.Join(err, m.Close())
		}
		left -= int(piece.Size)
	}
	if left != 0 {
		return nil, errors.Join(errors.New("the peer's memory has another size than it said"), m.Close())
	}
	return m, nil
}
