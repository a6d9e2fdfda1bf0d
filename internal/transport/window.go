package transport

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/nvl"
)

// A Window is this rank's part of a window, and its mappings and keys of the other parts.
type Window struct {
	endpoint.Window
	ls  *Links
	key uint64
	// since is the communicator's last launch before the window was made.
	since cuda.Epoch
	// own is this rank's part, with any padding for multicast.
	own       *nvl.Segment
	multicast bool
	// onHost keeps the parts in host memory, also for GPUs.
	onHost bool
	// keys is by port set, and nil until this rank's part is registered. The lock of the windows guards it.
	keys map[int]partKeys
	// offers is by rank, and is set once all ranks have made theirs.
	offers          []windowOffer
	table           alloc.Block // Addrs and Keys, where kernels read them
	regions, memory alloc.Closers
	// freed is set under freeing.
	freeing sync.Mutex
	freed   atomic.Bool
}

// A windowOffer is what peers need in order to write to a rank's part.
type windowOffer struct {
	WindowBytes int
	Addr        uint64
	Keys        map[int][]uint32  // by port set, and then by NIC
	Fabric      cuda.FabricHandle `json:",omitzero"`
}

// NewWindow returns a window of n bytes that has yet to be opened. This rank's part is lent, unless that is nil.
func (ls *Links) NewWindow(n int, lent *nvl.Segment, onHost bool) *Window {
	onHost = onHost && !ls.gpuPaths.job.MNNVL // Another machine's host memory cannot be mapped.
	w := &Window{Window: endpoint.Window{Owner: ls.self, Len: n}, ls: ls, own: lent, multicast: ls.topology.Multicast && !onHost, onHost: onHost}
	w.Close = sync.OnceValue(w.close)
	w.Users.Free = w.free
	if lent != nil {
		w.memory.Add(lent)
		w.Unshared = ls.gpuPaths.job.NoAccess
		// Lent memory cannot be padded any further.
		w.multicast = w.multicast && cuda.Held(lent).MappedBytes() >= ls.multicastBytes(n)
	}
	if k := ls.cfg.Kernels; k != nil {
		w.since = k.Done().Epoch()
	}
	return w
}

// Discard gives back what was lent to a window that Open has not numbered. CloseWindows closes all others.
func (w *Window) Discard() {
	if w.key == 0 {
		_ = w.memory.Close() // The caller has an error already.
	}
}

// Open is a collective call. It calls agree, which checks that all ranks are opening a window, before it sends anything.
func (w *Window) Open(ctx context.Context, agree func() error) error {
	ls := w.ls
	w.ID = int(ls.windows.add(w))
	w.key = firstWindowKey + uint64(w.ID)
	mine, err := w.allocate()
	if err != nil {
		return err
	}
	if err := agree(); err != nil {
		return err
	}
	offers, err := Gather(ctx, ls.cfg.Mesh, mine)
	if err != nil {
		return err
	}
	for rank, theirs := range offers {
		if theirs.WindowBytes != w.Len {
			return fault.New(fault.ErrMismatch, "the size is %d on rank %d and %d on rank %d", w.Len, ls.self.Rank, theirs.WindowBytes, rank)
		}
	}
	if ls.cfg.Device != nil {
		if err := w.upload(); err != nil {
			return err
		}
	}
	if err := w.attachLinked(ctx, offers); err != nil {
		return err
	}
	if w.multicast {
		if err := w.addMulticast(ctx); err != nil {
			return err
		}
	}
	return ls.cfg.Mesh.Barrier(ctx)
}

// allocate makes this rank's part, and opens it to peers.
func (w *Window) allocate() (mine windowOffer, err error) {
	ls := w.ls
	n := w.Len
	if w.multicast {
		n = ls.multicastBytes(n)
	}
	var addr uint64
	if w.own == nil {
		if addr, err = w.allocateOwn(n); err != nil {
			return mine, err
		}
	} else {
		addr = alloc.BlockOf(w.own).Addr()
	}
	own := alloc.BlockAt(ls.cfg.Device, addr, w.Len)
	w.Host, w.GPU = own.Host, own.Span
	w.Addrs, w.Keys = make([]uint64, ls.size()), make([]abi.WindowKeys, ls.size()*len(ls.nics()))
	w.Addrs[ls.self.Rank] = addr
	mine = windowOffer{WindowBytes: w.Len, Addr: alloc.BlockOf(w.own).Addr(), Fabric: ls.fabricHandleOf(w.own)}
	if mine.Keys, err = w.registerAll(); err != nil {
		return mine, err
	}
	if ls.server != nil {
		err = ls.server.Offer(w.key, w.own)
	}
	return mine, err
}

// allocateOwn returns the address of this rank's new part. Where some GPUs cannot map each other, it is in host memory.
func (w *Window) allocateOwn(n int) (addr uint64, err error) {
	device := w.ls.cfg.Device
	if w.onHost || w.ls.gpuPaths.job.NoAccess {
		device = nil
	}
	if w.own, err = nvl.Alloc(n, device); err != nil {
		return 0, err
	}
	return w.ls.keep(&w.memory, w.own)
}

// mapPart returns the address of a peer's part, which is zero if the two GPUs cannot map it.
func (w *Window) mapPart(ctx context.Context, path Path) (uint64, error) {
	if w.Unshared && path.Rings == hostMemory {
		return 0, nil
	}
	if w.ls.gpuPaths.byMNNVL[path.Peer] {
		return w.ls.mapFabric(&w.memory, w.offers[path.Peer].Fabric, w.own.Len())
	}
	mapped, err := w.ls.mapPeer(ctx, path.Peer, w.key, w.own.Len(), w.own.Span().Device)
	if err != nil {
		return 0, err
	}
	return w.ls.keep(&w.memory, mapped)
}

// attachLinked attaches the peers that are linked now. Later ones are attached as
// they are published.
func (w *Window) attachLinked(ctx context.Context, offers []windowOffer) error {
	w.ls.windows.mu.Lock()
	defer w.ls.windows.mu.Unlock()
	w.offers = offers
	for _, path := range w.ls.Paths() {
		if err := w.attach(ctx, w.ls.links[path.Peer]); err != nil {
			return fmt.Errorf("map the part of rank %d: %w", path.Peer, err)
		}
	}
	return nil
}

// attach finds a peer's part. The caller holds the lock of the windows.
func (w *Window) attach(ctx context.Context, l *link) error {
	path := l.path
	if w.offers == nil || path.Transport == "" {
		return nil
	}
	addr := w.offers[path.Peer].Addr
	w.ls.failovers.byPeer[path.Peer].Load().updateKeys()
	if path.Transport == NVL {
		var err error
		if addr, err = w.mapPart(ctx, path); err != nil {
			return err
		}
	} else if complete, err := w.setKeys(l); !complete || err != nil {
		return err // The address stays zero, which is how a put finds out.
	}
	w.Addrs[path.Peer] = addr
	if w.ls.cfg.Device == nil {
		return nil
	}
	return w.table.WriteWord(8*path.Peer, addr)
}

func (w *Window) upload() (err error) {
	addrs := abi.AsBytes(w.Addrs)
	table := slices.Concat(addrs, abi.AsBytes(w.Keys))
	if w.table, err = alloc.Private(&w.memory, w.ls.cfg.Device, len(table)); err != nil {
		return err
	}
	w.View = abi.Window{Addrs: w.table.Addr(), Keys: w.table.Addr() + uint64(len(addrs)), Bytes: uint64(w.Len)}
	return w.table.Write(0, table)
}

func (w *Window) close() error {
	w.ls.windows.remove(w)
	if w.ls.server != nil {
		w.ls.server.Withdraw(w.key)
	}
	return w.Users.Close()
}

// free follows close, once no call holds the window. The arguments of kernels are opaque, so
// any that was launched or captured while it was open may use it.
func (w *Window) free(bool) error {
	free := func() error {
		w.unlessFreed(func() { w.freed.Store(true) })
		return errors.Join(w.regions.Close(), w.memory.Close())
	}
	if k := w.ls.cfg.Kernels; k != nil {
		return k.Done().FreeAfter(w.since, free)
	}
	return free()
}

// windows is a communicator's open windows.
type windows struct {
	mu   sync.Mutex
	made uint64
	open map[*Window]bool
	// closed has those that kernels may still be using.
	closed []*Window
}

// add returns the window's number, which is the same on all ranks.
func (ws *windows) add(w *Window) uint64 {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.open == nil {
		ws.open = make(map[*Window]bool)
	}
	ws.open[w] = true
	ws.made++
	return ws.made - 1
}

func (ws *windows) remove(w *Window) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	delete(ws.open, w)
	ws.closed = append(slices.DeleteFunc(ws.closed, (*Window).isFreed), w)
}

// MayHaveWindows reports false only if no window has ever been made, and no buffer mapped. A closed one counts too, since a
// kernel keeps its memory. It does not wait for the lock, whose holder may be waiting for the communicator to fail.
func (ls *Links) MayHaveWindows() bool {
	if ls.buffers.everLent.Load() || !ls.windows.mu.TryLock() {
		return true
	}
	defer ls.windows.mu.Unlock()
	return ls.windows.made > 0
}

// CloseWindows closes those that are still open.
func (ls *Links) CloseWindows() error {
	ws := &ls.windows
	ws.mu.Lock()
	open := slices.Collect(maps.Keys(ws.open))
	ws.mu.Unlock()
	var errs []error
	for _, w := range open {
		errs = append(errs, w.Close())
	}
	return errors.Join(errs...)
}
