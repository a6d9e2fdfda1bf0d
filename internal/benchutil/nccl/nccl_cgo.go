package nccl

// #include "calls.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/dl"
)

// A Library is a loaded NCCL.
type Library struct {
	Version Version
	calls   *C.nccl_library
	windows *C.nccl_windows
	configs *C.nccl_configs
	// Older releases lack some of those two tables' functions.
	noWindows, noConfigs error
}

func open(path string) (*Library, error) {
	lib, calls, err := dl.Load[C.nccl_library](path, dl.Local)
	if err != nil {
		return nil, fmt.Errorf("load NCCL: %w (set IBCHAN_LIBNCCL to the path of libnccl.so.2)", err)
	}
	l := &Library{calls: calls}
	l.windows, l.noWindows = dl.Bind[C.nccl_windows](lib)
	l.configs, l.noConfigs = dl.Bind[C.nccl_configs](lib)
	var version C.int
	if err := l.check("ncclGetVersion", C.nccl_version(l.calls, &version)); err != nil {
		return nil, err
	}
	l.Version = Version(version)
	if version < C.NCCL_ABI_VERSION {
		return nil, fmt.Errorf("%s is NCCL %v, but setting its block count takes %v", path, l.Version, Version(C.NCCL_ABI_VERSION))
	}
	return l, nil
}

func checkIbchan(path string) error {
	lib, err := dl.Open(path, dl.Local)
	if err == nil && lib.Symbol("ibchanGetCounters") == nil {
		return fmt.Errorf("%s is not the libibchan_nccl.so that `make capi` builds", path)
	}
	return err
}

func (l *Library) check(call string, result C.int) error {
	if result == C.NCCL_ABI_SUCCESS {
		return nil
	}
	text := C.GoString(C.nccl_error_string(l.calls, result))
	if last := strings.TrimSpace(C.GoString(C.nccl_last_error(l.calls))); last != "" {
		return fmt.Errorf("%s: %s: %q", call, text, last)
	}
	return fmt.Errorf("%s: %s", call, text)
}

// NewID starts a rendezvous in this process.
func (l *Library) NewID() (id ID, err error) {
	err = l.check("ncclGetUniqueId", C.nccl_new_id(l.calls, (*C.nccl_id)(unsafe.Pointer(&id))))
	return id, err
}

// A Comm is one rank's communicator.
type Comm struct {
	lib *Library
	// handle is 0, which NCCL refuses, once closed. Of Close and Abort, the one that swaps it out frees it.
	handle atomic.Uintptr

	transfers []C.nccl_transfer // SendRecv's, kept so that it allocates once
	mu        sync.Mutex        // Abort may come during Register.
	windows   []C.uintptr_t
}

// Connect waits for all ranks, and returns a communicator whose kernels have
// the given number of blocks.
func (l *Library) Connect(id ID, rank, size, blocks int) (*Comm, error) {
	return l.connect(id, rank, size, C.int(blocks), C.int(blocks))
}

// ConnectUpTo is like Connect, but NCCL chooses each kernel's blocks, up to the given number if that is not 0.
func (l *Library) ConnectUpTo(id ID, rank, size, blocks int) (*Comm, error) {
	return l.connect(id, rank, size, C.NCCL_ABI_UNSET, cmp.Or(C.int(blocks), C.NCCL_ABI_UNSET))
}

func (l *Library) connect(id ID, rank, size int, minBlocks, maxBlocks C.int) (*Comm, error) {
	var handle C.uintptr_t
	result := C.nccl_init(l.calls, &handle, (*C.nccl_id)(unsafe.Pointer(&id)), C.int(rank), C.int(size), minBlocks, maxBlocks)
	if err := l.check("ncclCommInitRankConfig", result); err != nil {
		return nil, err
	}
	c := &Comm{lib: l}
	c.handle.Store(uintptr(handle))
	return c, nil
}

func (c *Comm) raw() C.uintptr_t { return C.uintptr_t(c.handle.Load()) }

var functions = [...]string{
	ReduceScatter: "ncclReduceScatter", AllGather: "ncclAllGather", AllReduce: "ncclAllReduce", Broadcast: "ncclBroadcast", Reduce: "ncclReduce",
}

// Run enqueues a collective.
func (c *Comm) Run(collective Collective, a Call) error {
	if a.Algorithm != Default && (c.lib.noConfigs != nil || c.lib.Version < C.NCCL_ABI_CALL_VERSION) {
		return fmt.Errorf("%w: NCCL %v cannot be told it for a call, which takes 2.32", ErrRefused, c.lib.Version)
	}
	result := C.nccl_collective(c.lib.calls, c.lib.configs, c.raw(), C.nccl_call{
		dst: C.uintptr_t(a.Dst), src: C.uintptr_t(a.Src), stream: C.uintptr_t(a.Stream), count: C.size_t(a.Count),
		collective: C.int(collective), _type: C.int(a.Type), op: C.int(a.Op), root: C.int(a.Root), algorithm: C.int(a.Algorithm),
	})
	err := c.lib.check(functions[collective], result)
	if a.Algorithm != Default && (result == C.NCCL_ABI_INVALID_ARGUMENT || result == C.NCCL_ABI_INVALID_USAGE) {
		return fmt.Errorf("%w: %w", ErrRefused, err)
	}
	return err
}

// Group enqueues what calls does on c as one group. NCCL keeps a group for each thread, so
// the goroutine must stay on its own, as it does in gpu.Device.Do.
func (c *Comm) Group(calls func(*Comm) error) error {
	if err := c.lib.check("ncclGroupStart", C.nccl_group_start(c.lib.calls)); err != nil {
		return err
	}
	err := calls(c)
	// The group ends after an error too, or it would take in the thread's later calls.
	return cmp.Or(err, c.lib.check("ncclGroupEnd", C.nccl_group_end(c.lib.calls)))
}

// SendRecv enqueues transfers as one group.
func (c *Comm) SendRecv(transfers []Transfer, t Type, s gpu.StreamHandle) error {
	c.transfers = c.transfers[:0]
	for _, x := range transfers {
		c.transfers = append(c.transfers, C.nccl_transfer{
			data: C.uintptr_t(x.Data), count: C.size_t(x.Count), peer: C.int(x.Peer), receives: C.bool(x.Receives),
		})
	}
	return c.lib.check("ncclSend and ncclRecv", C.nccl_send_recv(c.lib.calls, c.raw(),
		unsafe.SliceData(c.transfers), C.size_t(len(c.transfers)), C.int(t), C.uintptr_t(s)))
}

// wholePages rounds the size of a window up to what NCCL registers.
func wholePages(n int) C.size_t {
	const page = 4096
	return C.size_t((n + page - 1) / page * page)
}

// Alloc allocates n bytes that communicators can register.
func (l *Library) Alloc(n int) (gpu.Ptr, error) {
	if l.noWindows != nil {
		return 0, fmt.Errorf("NCCL %v cannot register windows: that takes 2.27", l.Version)
	}
	var data C.uintptr_t
	err := l.check("ncclMemAlloc", C.nccl_alloc(l.windows, &data, wholePages(n)))
	return gpu.Ptr(data), err
}

// Free frees memory from Alloc, once the communicators that registered it have ended.
func (l *Library) Free(data gpu.Ptr) error {
	return l.check("ncclMemFree", C.nccl_free(l.windows, C.uintptr_t(data)))
}

// Register makes n bytes from Alloc a symmetric window until Close or Abort, and reports
// whether NCCL could. All ranks call it.
func (c *Comm) Register(data gpu.Ptr, n int) (registered bool, err error) {
	var window C.uintptr_t
	err = c.lib.check("ncclCommWindowRegister", C.nccl_register(c.lib.windows, c.raw(), &window, C.uintptr_t(data), wholePages(n)))
	if window == 0 {
		return false, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.windows = append(c.windows, window)
	return true, err
}

// Err returns a failure of enqueued work.
func (c *Comm) Err() error {
	return c.lib.check("ncclCommGetAsyncError", C.nccl_async_error(c.lib.calls, c.raw()))
}

// Close waits for enqueued work and frees the communicator.
func (c *Comm) Close() (err error) {
	handle := C.uintptr_t(c.handle.Swap(0))
	if handle == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, window := range c.windows {
		err = errors.Join(err, c.lib.check("ncclCommWindowDeregister", C.nccl_deregister(c.lib.windows, handle, window)))
	}
	return errors.Join(err, c.lib.check("ncclCommDestroy", C.nccl_destroy(c.lib.calls, handle)))
}

// Abort makes running kernels leave and frees the communicator.
func (c *Comm) Abort() error {
	handle := C.uintptr_t(c.handle.Swap(0))
	if handle == 0 {
		return nil
	}
	return c.lib.check("ncclCommAbort", C.nccl_abort(c.lib.calls, handle))
}
