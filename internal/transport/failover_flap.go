package transport

import (
	"context"
	"slices"
	"time"
)

// FlapPorts tries failover on a host that has no fault. So many times, once traffic flows, it takes a port that a link
// uses for down, until the link has moved or has found no way. The port itself is not touched. It returns early if ctx ends.
func (ls *Links) FlapPorts(ctx context.Context, times int) (done int) {
	// between is enough descriptors for the replay of the last move to have ended.
	const between = 100
	until := func(done func() bool) bool {
		for ctx.Err() == nil && !done() {
			time.Sleep(100 * time.Microsecond)
		}
		return ctx.Err() == nil
	}
	for range times {
		before := ls.CountDescriptors()
		if !until(func() bool { return ls.CountDescriptors() > before+between }) {
			return done
		}
		for f := range ls.failovers.all {
			was := f.report.Load()
			if p := f.n.portCalled(was.nics[0]); p != nil && !p.isDown() {
				ls.onPortEvent(p, false)
				until(func() bool { return f.report.Load() != was })
				done++
				ls.onPortEvent(p, true)
				break
			}
		}
	}
	return done
}

// CanFailOver reports whether any link can.
func (ls *Links) CanFailOver() bool {
	for range ls.failovers.all {
		return true
	}
	return false
}

func (n *network) portCalled(name string) *port {
	n.portsMu.Lock()
	defer n.portsMu.Unlock()
	if i := slices.IndexFunc(n.ports, func(p *port) bool { return p.name() == name }); i >= 0 {
		return n.ports[i]
	}
	return nil
}
