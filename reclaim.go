package ibchan

import (
	"io"
	"sync"
	"time"

	"github.com/ibchan/ibchan/internal/wait"
)

// launches is every GPU communicator of the process.
var launches = registry{live: make(map[*kernels]io.Closer)}

// A registry frees GPU and pinned memory only while none of its communicators
// has a kernel running. Freeing waits for all kernels of the process and holds up
// its other driver calls meanwhile, and a kernel may be waiting for one of those:
// a peer's launch, or a proxy's copy.
type registry struct {
	// launching is held for reading during a launch. Nobody waits to write it: a
	// launch into a full stream blocks, and a writer queued behind that would shut
	// out the peer's launch that lets the stream drain.
	launching sync.RWMutex

	mu sync.Mutex
	// live has the memory of communicators that wait only to be freed, and nil for the others.
	live     map[*kernels]io.Closer
	pending  closers
	retrying bool
}

const reclaimEvery = 10 * time.Millisecond

func (r *registry) add(k *kernels) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.live[k] = nil
}

// find returns a communicator that match accepts, or nil.
func (r *registry) find(match func(*kernels) bool) *kernels {
	r.mu.Lock()
	defer r.mu.Unlock()
	for k := range r.live {
		if match(k) {
			return k
		}
	}
	return nil
}

// retire forgets k, and frees its memory as free does, once no graph holds it.
func (r *registry) retire(k *kernels, memory io.Closer) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.live[k] = memory
	return r.reclaimSoon()
}

// free frees memory now if it can, and otherwise in the background.
func (r *registry) free(memory io.Closer) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending.add(memory)
	return r.reclaimSoon()
}

func (r *registry) reclaimSoon() error {
	err := r.reclaim()
	if r.owes() && !r.retrying {
		r.retrying = true
		go r.retry()
	}
	return err
}

func (r *registry) owes() bool {
	for _, memory := range r.live {
		if memory != nil {
			return true
		}
	}
	return len(r.pending.list) > 0
}

func (r *registry) reclaim() error {
	if !r.launching.TryLock() {
		return nil
	}
	defer r.launching.Unlock()
	for k := range r.live {
		if k.running() {
			return nil
		}
	}
	for k, memory := range r.live {
		if memory != nil && k.done.Graphs() == 0 {
			r.pending.add(memory)
			delete(r.live, k)
		}
	}
	return r.pending.Close()
}

func (r *registry) retry() {
	for again, began := true, time.Now(); again; {
		time.Sleep(wait.Nap(time.Since(began), reclaimEvery))
		r.mu.Lock()
		_ = r.reclaim() // Whoever asked has returned, and could do nothing about it.
		r.retrying = r.owes()
		again = r.retrying
		r.mu.Unlock()
	}
}
