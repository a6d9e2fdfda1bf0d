package transport

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cuda"
)

// A Mapping is a run of pieces of the program's own GPU memory, which peers map when a call first needs that.
// It lasts as long as a registration, a call, a kernel or a graph uses it.
type Mapping struct {
	ls     *Links
	id     uint64
	pieces []cuda.Piece

	// These belong to the lock of the buffers. refs counts registrations and calls.
	refs int
	use  cuda.Use
	// polled says that the reclaimer is waiting for the graphs, and retired that no call can find the mapping any more.
	polled, retired bool
	// started says that the peers have been asked.
	started bool

	// settled is closed once addrs, which are those of the first piece, or refusal is set.
	settled chan struct{}
	addrs   [abi.LLRanks]uint64
	refusal error
	// unmapped is closed once the peers have answered the request to unmap, if one is due.
	unmapped chan struct{}
}

// mapLimit is how long a call waits for its peers to map a buffer. A peer's driver may be waiting for a kernel
// that waits for this very call, which must then go on and stage.
const mapLimit = time.Second

// holdMapping returns a mapping of all the pieces with one more reference. It needs the lock.
func (ls *Links) holdMapping(pieces []cuda.Piece) *Mapping {
	b := &ls.buffers
	for _, m := range b.mappings {
		if m.covers(pieces) {
			m.refs++
			return m
		}
	}
	b.made++
	m := &Mapping{
		ls: ls, id: b.made, pieces: slices.Clone(pieces), refs: 1, use: ls.cfg.Kernels.Done().NewUse(),
		settled: make(chan struct{}), unmapped: make(chan struct{}),
	}
	b.mappings = append(b.mappings, m)
	return m
}

func (m *Mapping) covers(pieces []cuda.Piece) bool {
	if len(pieces) == 0 {
		return false
	}
	i := slices.Index(m.pieces, pieces[0])
	return i >= 0 && slices.Equal(m.pieces[i:min(i+len(pieces), len(m.pieces))], pieces)
}

func (m *Mapping) isSettled() bool {
	select {
	case <-m.settled:
		return true
	default:
		return false
	}
}

func (m *Mapping) isPending() bool { return m.started && !m.isSettled() }

// start asks the peers, unless that has been done, and returns how long the caller may wait for them. It needs the lock.
func (m *Mapping) start() time.Duration {
	if m.started {
		return 0
	}
	b, limit := &m.ls.buffers, mapLimit
	// A peer that has yet to answer an earlier request would cost each new buffer the whole limit.
	if slices.ContainsFunc(b.mappings, (*Mapping).isPending) {
		limit = 0
	}
	m.started = true
	b.everLent.Store(true)
	go func() {
		m.refusal = cmp.Or(m.eachRank(m.mapAt)...)
		if m.refusal != nil {
			m.ls.cfg.Logger.Debug("peers cannot map a buffer, so calls stage it", "address", m.pieces[0].Base, "reason", m.refusal)
			m.eachRank(m.unmapAt)
		}
		close(m.settled)
	}()
	return limit
}

func (m *Mapping) eachRank(step func(rank int) error) []error {
	ranks := make([]int, m.ls.size())
	for rank := range ranks {
		ranks[rank] = rank
	}
	return sideBySide(ranks, step)
}

// sharesProcess reports whether a rank is in this one's process, and whether it has its GPU and so its addresses too.
func (ls *Links) sharesProcess(rank int) (process, addresses bool) {
	process = ls.cfg.Roster[rank].Process == ls.cfg.Roster[ls.self.Rank].Process
	return process, process && ls.cfg.GPUs[rank] == ls.cfg.GPUs[ls.self.Rank]
}

func (m *Mapping) mapAt(rank int) error {
	first, last := m.pieces[0], m.pieces[len(m.pieces)-1]
	m.addrs[rank] = uint64(first.Base)
	sameProcess, sameAddresses := m.ls.sharesProcess(rank)
	switch {
	case rank == m.ls.self.Rank:
		return nil
	case first.Legacy && sameProcess && !sameAddresses:
		// Enabling peer access would change how the program's own allocations and copies behave.
		return errors.New("another GPU of the same process cannot open memory from cudaMalloc")
	}
	request := mapRequest{Op: opAppend, ID: m.id, Total: int64(last.Base-first.Base) + int64(last.Size)}
	if first.Legacy {
		request.Op = opOpenIPC
	}
	for _, p := range m.pieces {
		// A rank that shares the addresses needs no export, but which memory qualifies must not depend on that.
		handle, f, err := (*cuda.Device)(m.ls.cfg.Device).Export(p)
		if err == nil && !sameAddresses {
			request.Handle, request.Size = handle, int64(p.Size)
			m.addrs[rank], err = m.ls.ask(rank, request, f)
		}
		_ = f.Close() // A nil file only returns an error.
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *Mapping) unmapAt(rank int) (err error) {
	if _, sameAddresses := m.ls.sharesProcess(rank); !sameAddresses {
		_, err = m.ls.ask(rank, mapRequest{Op: opUnmap, ID: m.id}, nil)
	}
	return err
}

// await reports whether all peers have mapped the pieces, and waits up to limit for them.
func (m *Mapping) await(ctx context.Context, limit time.Duration) bool {
	if limit > 0 {
		select {
		case <-m.settled:
		case <-ctx.Done():
		case <-time.After(limit):
		}
	}
	return m.isSettled() && m.refusal == nil
}

// Release ends a call's reference. The launches since an epoch may have given out the addresses.
func (m *Mapping) Release(since cuda.Epoch) {
	b := &m.ls.buffers
	b.mu.Lock()
	m.use.Note(since)
	b.mu.Unlock()
	m.drop()
}

// drop ends a reference.
func (m *Mapping) drop() {
	b := &m.ls.buffers
	b.mu.Lock()
	m.refs--
	poll := m.refs == 0 && !m.polled
	m.polled = m.polled || poll
	b.mu.Unlock()
	if poll {
		cuda.Poll(m.retire)
	}
}

// retire begins to unmap, unless a reference or a graph is left. It reports whether that has begun, now or before.
func (m *Mapping) retire() bool {
	b := &m.ls.buffers
	b.mu.Lock()
	defer b.mu.Unlock()
	if m.retired || m.refs > 0 || m.use.InGraph() {
		return m.retired
	}
	m.retired = true
	b.mappings = slices.DeleteFunc(b.mappings, func(other *Mapping) bool { return other == m })
	if !m.started {
		close(m.unmapped)
		return true
	}
	done := m.ls.cfg.Kernels.Done()
	_ = done.FreeAfter(done.Epoch(), func() error { // It returns only this function's error.
		go m.unmap()
		return nil
	})
	return true
}

// unmap follows the last kernel that gave out the addresses.
func (m *Mapping) unmap() {
	defer close(m.unmapped)
	<-m.settled
	// A kernel that failed has not waited for its peers, which then unmap by themselves: see serveBuffers.
	m.ls.cfg.Kernels.CollectFault()
	if m.refusal != nil || m.ls.self.Word.Err() != nil {
		return
	}
	if err := errors.Join(m.eachRank(m.unmapAt)...); err != nil {
		m.ls.cfg.Logger.Debug("a peer has not unmapped a buffer", "address", m.pieces[0].Base, "reason", err)
	}
}

// awaitUnmapped waits up to limit for the peers to unmap those of the mappings that nothing uses any more.
func awaitUnmapped(limit time.Duration, mappings ...*Mapping) {
	retired := slices.DeleteFunc(mappings, func(m *Mapping) bool { return !m.retire() })
	over := time.After(limit)
	for _, m := range retired {
		select {
		case <-m.unmapped:
		case <-over:
			return
		}
	}
}
