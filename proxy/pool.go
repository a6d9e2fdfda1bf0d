// Package proxy posts work to NICs on behalf of goroutines and GPU kernels.
//
// A producer writes a [Descriptor] into its own [Queue], and one of a [Pool]'s
// goroutines turns it into work requests and reports when they have taken
// effect. Every queue has its own queue pairs and a bounded share of each pass
// over the queues, so one that floods, stalls or fails holds up no other.
//
// A queue can outlive its queue pairs: see [Queue.Move].
//
// A goroutine with no work spins, then yields, then parks. A host producer wakes
// it by posting. A kernel cannot, so whoever launches one calls [Pool.Wake];
// without that call, its first descriptor waits for up to [WakeTime].
//
// A goroutine that waits for a queue can do the pool's work meanwhile, with [Pool.Help].
// With [Config.Crowded] or [Config.Helped], such goroutines do most of it.
//
// If the NICs are nearer to some of the process's CPUs than to others (see
// [ib.Info.CPUs]), each goroutine has a thread of its own on those.
package proxy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/wait"
)

var errClosed = fmt.Errorf("proxy: the pool is closed: %w", os.ErrClosed)

// Config configures a [Pool].
type Config struct {
	// NICs must stay open until the pool is closed.
	NICs []ib.NIC
	// Workers is the most goroutines to run; zero means 1. Each owns one
	// completion queue on each NIC, and starts with its first queue.
	Workers int
	// Crowded says that the workers have no cores of their own. While goroutines call
	// [Pool.Help] they then make only a pass a millisecond, so a producer that will not
	// call it soon should call [Pool.Hurry].
	Crowded bool
	// Helped is Crowded for workers that do have cores, except for a while after each [Pool.Offload] or [Pool.Wake].
	// A producer's short posts then leave together, where a worker would send each as it came.
	Helped bool
	// OnError, if set, is called once for each queue that fails, by a worker or
	// a caller of [Pool.Help]. It may call any method of the pool, Close included.
	// The first error of a queue's Flush is reported even after another failure.
	// It is also called each time that a queue is interrupted.
	OnError func(*Error)
	// Busy, if set, reports whether a kernel that may post is still running, which
	// keeps workers from parking until they have had no work for 100 ms. Several
	// may call it at once. It must not block: the caller's queues wait meanwhile.
	Busy func() bool
	// Tight, with Busy, says that a worker may well share its core with a thread that spins while it
	// waits for a kernel. Workers then sleep between polls for a few microseconds, and never yield.
	Tight bool
	// OnDone, if set, is told of each descriptor that has taken effect. Several may
	// call it at once. It must neither block nor call the pool.
	OnDone func(Done)
}

// Done tells of a descriptor that has taken effect.
type Done struct {
	Peer, Channel int
	Bytes         uint64
	// Taken is when a worker took it from its queue.
	Taken time.Time
}

// An Error tells why a queue failed.
type Error struct {
	Peer    int
	Channel int
	// NIC is the name of the NIC that the failed lane uses or, if its queue pair
	// is a [fmt.Stringer], what that said at the time.
	NIC string
	// Err is an [ib.Status], or why a post or a Flush failed. It is
	// [ib.Flushed] only if the NIC gave no other cause.
	Err error
	// Interrupted says that the queue has only stopped, and waits for [Queue.Move] or [Queue.Abandon].
	Interrupted bool
}

func (e *Error) Error() string {
	return fmt.Sprintf("proxy: peer %d, channel %d, NIC %s: %v", e.Peer, e.Channel, e.NIC, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// Stats counts what a pool has done.
type Stats struct {
	// Descriptors counts those taken from queues.
	Descriptors uint64
	// Replays counts the times that one was posted again after a [Queue.Move].
	Replays uint64
	// Posts counts calls of [ib.QP.Post], and Requests what they carried.
	Posts    uint64
	Requests uint64
	// Polls counts calls of [ib.CQ.Poll].
	Polls uint64
	// Parks counts the times that a worker went to sleep.
	Parks uint64
	// Flushes counts calls of [QueueConfig.Flush].
	Flushes uint64
}

// A Pool is a set of goroutines that serve queues. Its methods may be called
// concurrently.
type Pool struct {
	cfg     Config
	cpus    cpuSet // for the workers
	workers []*worker
	helped  bool // Crowded or Helped
	// keepsThreads says that a worker parks in its thread. Where threads spin in CUDA, any other thread that had to
	// pass it a wake-up could be queued behind one of them for milliseconds.
	keepsThreads bool
	closed       atomic.Bool

	mu     sync.Mutex // orders AddNICs, NewQueue and Close
	nics   []ib.NIC
	infos  []ib.Info // by NIC
	queues []*Queue
}

// NewPool returns a pool with no queues.
func NewPool(cfg Config) (*Pool, error) {
	if cfg.Workers < 0 {
		return nil, fmt.Errorf("proxy: Workers is %d, but must not be negative", cfg.Workers)
	}
	p := &Pool{cfg: cfg, helped: cfg.Crowded || cfg.Helped}
	// Go takes a while to reuse the processor of a thread that sleeps, so there must be others.
	p.keepsThreads = cfg.Busy != nil && !p.helped && runtime.GOMAXPROCS(0) > 2
	for range cmp.Or(cfg.Workers, 1) {
		p.workers = append(p.workers, newWorker(p))
	}
	if _, err := p.AddNICs(cfg.NICs); err != nil {
		return nil, err
	}
	p.cpus = nearCPUs(p.infos)
	return p, nil
}

// AddNICs gives the pool more NICs, all or none, and returns the first one's number for [ib.Route.NIC]. They must
// stay open until the pool is closed. The workers keep to the CPUs of [Config.NICs].
func (p *Pool) AddNICs(nics []ib.NIC) (first int, _ error) {
	if len(nics) == 0 || slices.Contains(nics, nil) {
		return 0, errors.New("proxy: NICs must hold at least one NIC, and no nil")
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return 0, errClosed
	}
	var infos []ib.Info
	for _, nic := range nics {
		info := nic.Info()
		if info.MaxMessage < 1 {
			return 0, fmt.Errorf("proxy: NIC %s has a MaxMessage of %d bytes", info.Name, info.MaxMessage)
		}
		info.MaxMessage = min(info.MaxMessage, math.MaxUint32/2+1) // a request's length has 32 bits
		infos = append(infos, info)
	}
	cqs, err := newCQs(slices.Repeat(nics, len(p.workers)))
	if err != nil {
		return 0, err
	}
	for i, w := range p.workers {
		w.mu.Lock()
		w.cqs = append(w.cqs, cqs[i*len(nics):][:len(nics)]...)
		w.mu.Unlock()
	}
	first = len(p.nics)
	p.nics, p.infos = append(p.nics, nics...), append(p.infos, infos...)
	return first, nil
}

// newCQs creates a completion queue on each NIC, or on none.
func newCQs(nics []ib.NIC) (cqs []ib.CQ, _ error) {
	for _, nic := range nics {
		cq, err := nic.NewCQ()
		if err != nil {
			err = fmt.Errorf("proxy: create a completion queue on NIC %s: %w", nic.Info().Name, err)
			for _, made := range cqs {
				err = errors.Join(err, made.Close())
			}
			return nil, err
		}
		cqs = append(cqs, cq)
	}
	return cqs, nil
}

// Watch has a worker, picked as by [QueueConfig.Worker], call do whenever word has
// changed, from zero at first, until the pool is closed. It lets a kernel ask for what
// no [Descriptor] can say, such as the ring of a doorbell. word must stay valid until then.
// do reports whether it found work, and must not use the pool.
func (p *Pool) Watch(worker int, word *atomic.Uint64, do func() bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() || word == nil || do == nil {
		return
	}
	w := p.workers[uint(worker)%uint(len(p.workers))]
	w.mu.Lock()
	w.watches = append(w.watches, watch{word: word, do: do})
	w.mu.Unlock()
	w.start()
	slow.add(p)
}

// Wake makes the workers poll as if they had just had work. Call it after
// launching a kernel that posts. It costs next to nothing if they are awake.
func (p *Pool) Wake() {
	for _, w := range p.workers {
		// The system may have queued the worker's thread behind this one, which may go on to spin in CUDA for whole time slices.
		if w.wakeUp() && p.cfg.Busy != nil {
			wait.YieldThread()
		}
	}
}

// Help lends the pool a goroutine that is waiting anyway, which saves a software
// NIC's traffic the hop to another. It makes one pass for each worker that is not
// in the middle of one, and never blocks. A long run of calls keeps the workers
// awake; a few between naps leave them parked. After Close it does nothing.
func (p *Pool) Help() {
	for _, w := range p.workers {
		w.help(false)
	}
}

// NeedsHelp reports whether the pool is crowded or helped, so that any goroutine that waits should call Help.
func (p *Pool) NeedsHelp() bool { return p != nil && p.helped }

// Hurry starts the descriptors that goroutines have posted to a crowded or helped pool, on the
// caller's goroutine if it can. Those of expendable queues go along, but a few are not
// worth a pass of their own. It does nothing to any other pool, and never blocks.
func (p *Pool) Hurry() {
	for _, w := range p.workers {
		if w.owed.Load() && !w.help(true) {
			w.wakeUp() // The pass under way may have missed them.
		}
	}
}

// Offload is Hurry for work that is worth another core. If the workers have cores, they take it up.
func (p *Pool) Offload() {
	if p.cfg.Crowded {
		p.Hurry()
	} else if p.cfg.Helped {
		p.Wake()
	}
}

// Stats returns the counts so far.
func (p *Pool) Stats() Stats {
	var sum Stats
	for _, w := range p.workers {
		w.mu.Lock()
		sum.Descriptors += w.stats.Descriptors
		sum.Replays += w.stats.Replays
		sum.Posts += w.stats.Posts
		sum.Requests += w.stats.Requests
		sum.Polls += w.stats.Polls
		sum.Flushes += w.stats.Flushes
		sum.Parks += w.stats.Parks
		w.mu.Unlock()
	}
	return sum
}

// Close stops the workers and closes the completion queues and queue pairs, but
// not the NICs. It drops outstanding descriptors: wait for [Queue.Idle] to keep
// them. When it returns, the pool no longer touches queue memory or calls Busy,
// though a call of OnError may still be under way. It may be repeated.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Swap(true) {
		return nil
	}
	slow.remove(p)
	// The workers close concurrently, since each completion queue may linger for a peer that has stopped.
	errs := make([]error, len(p.workers))
	var closing sync.WaitGroup
	for i, w := range p.workers {
		closing.Go(func() { errs[i] = w.close() })
	}
	closing.Wait()
	for _, q := range p.queues {
		q.detach()
	}
	return errors.Join(errs...)
}

func (p *Pool) report(failures []*Error) {
	for _, err := range failures {
		if p.cfg.OnError != nil {
			p.cfg.OnError(err)
		}
	}
}
