package proxy

import (
	"slices"
	"sync"
	"time"
)

// WakeTime is how often parked pools are checked for descriptors that a kernel
// has published with no call of [Pool.Wake], as in a replayed graph.
const WakeTime = 5 * time.Millisecond

// slow is shared by the process, so that idle pools cost one timer in all.
var slow slowPoller

// A slowPoller runs a goroutine for as long as any pool has a kernel's queue.
type slowPoller struct {
	mu    sync.Mutex
	pools []*Pool
	stop  chan struct{}
}

func (s *slowPoller) add(p *Pool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(s.pools, p) {
		return
	}
	if s.pools = append(s.pools, p); len(s.pools) == 1 {
		s.stop = make(chan struct{})
		go s.run(s.stop)
	}
}

func (s *slowPoller) remove(p *Pool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(s.pools, p); i >= 0 {
		if s.pools = slices.Delete(s.pools, i, i+1); len(s.pools) == 0 {
			close(s.stop)
		}
	}
}

func (s *slowPoller) run(stop <-chan struct{}) {
	ticker := time.NewTicker(WakeTime)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return
		case <-ticker.C:
		}
		s.mu.Lock()
		for _, p := range s.pools {
			// A kernel that posts to one worker will soon post to the others.
			if slices.ContainsFunc(p.workers, (*worker).overslept) {
				p.Wake()
			}
		}
		s.mu.Unlock()
	}
}

// overslept reports whether the worker is parked though a kernel has work for it.
func (w *worker) overslept() bool {
	if w.state.Load() != parked || !w.mu.TryLock() {
		return false
	}
	defer w.mu.Unlock()
	return w.doChores() || slices.ContainsFunc(w.consumers, func(c *consumer) bool { return c.kernel && c.fresh() || c.wantsFlush() })
}
