package cuda

import (
	"slices"
	"sync"

	"github.com/ibchan/ibchan/internal/inuse"
)

// An allocation keeps device or pinned memory alive after its Close, while calls, kernels or graphs are known to use
// it.
type allocation struct {
	inuse.Memory
	free func() error
	// blocks says that free waits for all kernels of the process.
	blocks bool

	usesMu sync.Mutex
	uses   []Use
}

// A Use records that a chain's kernels, and the graphs that captured them, have been given some memory.
type Use struct {
	chain  *Event
	graphs []*capture
}

// NewUse returns a use by the event's chain that has no graphs yet.
func (e *Event) NewUse() Use { return Use{chain: e} }

// Note adds the graphs that have captured a launch since an epoch.
func (u *Use) Note(since Epoch) {
	e := u.chain
	for _, g := range e.graphsBetween(since, e.Epoch()) {
		if !slices.Contains(u.graphs, g) {
			u.graphs = append(slices.DeleteFunc(u.graphs, func(old *capture) bool { return !e.exists(old) }), g)
		}
	}
}

// InGraph reports whether one of the graphs can still run.
func (u *Use) InGraph() bool { return slices.ContainsFunc(u.graphs, u.chain.exists) }

func (a *allocation) track(p Ptr, n int, blocks bool, free func() error) {
	a.Owner, a.Free, a.blocks = a, a.retire, blocks
	a.free = func() error { return a.Remove(free) }
	a.Add(uint64(p), n)
}

// Used notes that the launches since an epoch may have been given m, which the caller still holds.
func (e *Event) Used(m *inuse.Memory, since Epoch) {
	a, ok := m.Owner.(*allocation)
	if !ok {
		return
	}
	a.usesMu.Lock()
	defer a.usesMu.Unlock()
	i := slices.IndexFunc(a.uses, func(u Use) bool { return u.chain == e })
	if i < 0 {
		a.uses = append(slices.DeleteFunc(a.uses, func(u Use) bool { return u.chain.count.Closed() }), e.NewUse())
		i = len(a.uses) - 1
	}
	a.uses[i].Note(since)
}

func (a *allocation) inGraph() bool {
	return slices.ContainsFunc(a.uses, func(u Use) bool { return u.InGraph() })
}

// retire runs when the memory is closed and no call holds it, so its uses no longer change.
func (a *allocation) retire(late bool) error {
	if a.blocks {
		if !late && !a.inGraph() {
			return a.free()
		}
		// Only the caller of Close has agreed to wait for all kernels.
		return reclaim.once(func() bool { return !a.inGraph() }, func() error {
			WhenIdle(a.free)
			return nil
		})
	}
	var fences []*fence
	for _, u := range a.uses {
		fences = append(fences, u.chain.newFence())
	}
	return reclaim.once(func() bool {
		fences = slices.DeleteFunc(fences, (*fence).hasPassed)
		return len(fences) == 0 && !a.inGraph()
	}, a.free)
}
