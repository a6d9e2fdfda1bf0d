package transport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/fdpass"
)

// This file has both ends of the connection by which a rank asks a peer to map its buffers.

// buffersKey lies above the ranks, and below the server's other keys.
const buffersKey = beaconKey - 1

// maxImports bounds what one peer can have a rank map.
const maxImports = 1 << 16

type mapOp uint8

const (
	opOpenIPC mapOp = iota + 1
	opAppend        // with a descriptor
	// opUnmap promises that every kernel which gave out the address has ended without a failure. Those
	// kernels have waited for their peers, so no kernel of the peer's will use the address again.
	opUnmap
)

// A mapRequest concerns one piece of a mapping, or all of it for opUnmap.
type mapRequest struct {
	Op mapOp
	// ID is the owner's number for the mapping, whose pieces have Total bytes.
	ID          uint64
	Total, Size int64
	Handle      cuda.IPCHandle
}

// A mapReply has the address of the mapping's first piece, or else a reason that is padded with zeros.
type mapReply struct {
	Addr   uint64
	Reason [256]byte
}

// A bufferPeer is the owner's end. It is dialled at the first request, and closed when the communicator fails or closes.
type bufferPeer struct {
	mu     sync.Mutex
	conn   *fdpass.Conn
	broken error
}

// ask has no deadline, so that a late answer still counts. Its callers run in the background.
func (ls *Links) ask(peer int, request mapRequest, f *os.File) (uint64, error) {
	p := &ls.buffers.peers[peer]
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn == nil && p.broken == nil {
		var conn fdpass.Conn
		conn, p.broken = fdpass.Dial(ls.cfg.Working, ls.addresses[peer], ls.cfg.Mesh.Secret(), buffersKey)
		if p.broken == nil {
			p.conn = &conn
			context.AfterFunc(ls.cfg.Working, conn.Close)
		}
	}
	var reply mapReply
	if p.broken == nil {
		p.broken = p.conn.Send(request, f)
	}
	if p.broken == nil {
		var stray *os.File
		stray, p.broken = p.conn.Receive(&reply)
		_ = stray.Close() // A nil file only returns an error.
	}
	if reply.Reason[0] != 0 {
		return 0, Reported(peer, string(bytes.TrimRight(reply.Reason[:], "\x00")))
	}
	return reply.Addr, p.broken
}

// An importer is the peer's end.
type importer struct {
	ls      *Links
	imports map[uint64]*cuda.Import
}

func (ls *Links) serveBuffers(conn fdpass.Conn) {
	im := importer{ls, make(map[uint64]*cuda.Import)}
	stop := context.AfterFunc(ls.cfg.Working, conn.Close)
	for im.answer(conn) == nil { //nolint:revive // The condition does the work.
	}
	stop()
	conn.Close()
	if len(im.imports) == 0 {
		return
	}
	// The owner may have given out an address just before it failed, and a kernel that this rank has yet to
	// launch or replay would then use it. So what is left stays until no such kernel can run.
	<-ls.cfg.Working.Done()
	_ = ls.cfg.Kernels.Done().FreeAfter(0, func() (err error) { // Nobody is left to tell of an error.
		for _, m := range im.imports {
			err = errors.Join(err, m.Close())
			ls.buffers.imported.Add(-1)
		}
		return err
	})
}

// answer serves one request, and returns an error only if the connection has ended.
func (im importer) answer(conn fdpass.Conn) error {
	var request mapRequest
	f, err := conn.Receive(&request)
	if err != nil {
		return err
	}
	var reply mapReply
	reply.Addr, err = im.carryOut(request, f)
	_ = f.Close() // A mapping needs no descriptor.
	if err != nil {
		copy(reply.Reason[:], err.Error())
	}
	return conn.Send(reply, nil)
}

func (im importer) carryOut(r mapRequest, f *os.File) (_ uint64, err error) {
	device, m := (*cuda.Device)(im.ls.cfg.Device), im.imports[r.ID]
	switch {
	case r.Op == opUnmap && m == nil:
		return 0, nil
	case r.Op == opUnmap:
		delete(im.imports, r.ID)
		defer im.ls.buffers.imported.Add(-1)
		return 0, m.CloseSoon()
	case r.Op == opAppend && f != nil && m != nil:
		return uint64(m.Ptr), m.Append(f, int(r.Size))
	case len(im.imports) == maxImports:
		err = fmt.Errorf("it has mapped %d buffers of this rank already", maxImports)
	case r.Op == opAppend && f != nil && r.Total > 0:
		m, err = device.Reserve(int(r.Total))
	case r.Op == opOpenIPC && m == nil:
		m, err = device.OpenIPC(r.Handle)
	default:
		err = errors.New("the request is malformed")
	}
	if err != nil {
		return 0, err
	}
	im.imports[r.ID] = m
	im.ls.buffers.imported.Add(1)
	if r.Op == opAppend {
		err = m.Append(f, int(r.Size))
	}
	return uint64(m.Ptr), err
}
