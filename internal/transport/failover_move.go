package transport

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/proxy"
)

// A moveOffer says that a rank has closed a link's queue pairs, and is what the peer needs in order to write to it again.
type moveOffer struct {
	// QPs is by column, and then by lane.
	QPs [][][]byte //nolint:revive // QPs is a plural, not queries per second.
	// Ports is by own NIC.
	Ports []portOffer
	// Signals lists the peer's counters that signals were on their way to.
	Signals []uint64
}

// A portOffer has the remote keys on one port, which is number NIC of a port set. Windows is as in a nicOffer.
type portOffer struct {
	Set, NIC int
	Keys     abi.Keys
	Windows  map[int][]uint32
}

// move gives all the link's queues new queue pairs, between the pairs of ports in next, and replays what was lost.
//
// Each end reads its counters only after both have closed their old queue pairs. So no old request can land later, and the
// counters tell exactly which signals have arrived. That holds again if the new queue pairs fail during the replay.
func (f *failover) move(ctx context.Context, s *survey, next []portPair) error {
	began, mesh := time.Now(), f.ls.cfg.Mesh
	detours := make([]*detour, len(next))
	for nic, pair := range next {
		if pair != ownPair(nic) {
			detours[nic] = &detour{port: f.opened[f.mine(pair)]}
		}
	}
	f.unmoved = true
	mine, err := f.replaceQueuePairs(next, detours)
	theirs, err := swap(ctx, mesh, f.peer, mine, err)
	var values []uint64
	if err == nil {
		values, err = f.acceptMove(ctx, theirs)
		values, err = swap(ctx, mesh, f.peer, values, err)
	}
	if err != nil {
		f.countFlaps(next)
		return err
	}
	if len(values) != len(mine.Signals) {
		return errOutOfStep(f.peer, fmt.Errorf("it gives %d counters for %d", len(values), len(mine.Signals)))
	}
	words := make(map[uint64]uint64)
	for i, addr := range mine.Signals {
		words[addr] = values[i]
	}
	f.setDetours(detours, theirs.Ports)
	f.noteMove(s, next, began) // Whoever sees a call end must also see the count.
	f.at, f.unmoved, f.pause, f.since = next, false, 0, time.Time{}
	for _, q := range f.proxied {
		if err := q.Resume(words); err != nil {
			return err
		}
	}
	return nil
}

// countFlaps counts one failure for each of the pairs, however often it is listed.
func (f *failover) countFlaps(pairs []portPair) {
	for i, pair := range pairs {
		if slices.Contains(pairs[:i], pair) {
			continue
		}
		if f.flaps[pair] == nil {
			f.flaps[pair] = new(flapCount)
		}
		f.flaps[pair].add(f.ls.failbackTime())
	}
}

func (f *failover) replaceQueuePairs(next []portPair, detours []*detour) (mine moveOffer, _ error) {
	placements := make([]proxy.Placement, len(next))
	for nic, pair := range next {
		p := f.opened[f.mine(pair)]
		placements[nic].NIC = p.set.first + p.index
		if d := detours[nic]; d != nil {
			placements[nic].Rekey = d.rekey
		}
		mine.Ports = append(mine.Ports, portOffer{Set: p.set.id, NIC: p.index, Keys: remoteKeysOf(p.keys), Windows: f.ls.windows.remoteKeys(p.set)})
	}
	for column, q := range f.proxied {
		var lanes []proxy.Placement
		for _, route := range f.n.routes(column) {
			lanes = append(lanes, placements[route.NIC])
		}
		signals, err := q.Move(lanes)
		if err != nil {
			return mine, err
		}
		mine.QPs, mine.Signals = append(mine.QPs, q.Addresses()), append(mine.Signals, signals...)
	}
	return mine, nil
}

// acceptMove connects the new queue pairs, and returns the values of the counters that the peer has asked for.
func (f *failover) acceptMove(ctx context.Context, theirs moveOffer) (values []uint64, _ error) {
	if len(theirs.QPs) != len(f.proxied) || len(theirs.Ports) != len(f.at) {
		return nil, fmt.Errorf("rank %d offers %d queues on %d ports", f.peer, len(theirs.QPs), len(theirs.Ports))
	}
	for _, addr := range theirs.Signals {
		offset := addr - f.memory.Addr()
		if offset%8 != 0 || offset >= uint64(f.shape.ControlBytes()) {
			return nil, fmt.Errorf("rank %d has signalled %#x, which is no counter", f.peer, addr)
		}
		value, err := f.memory.ReadWord(int(offset))
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	for column, q := range f.proxied {
		if err := connectWithin(ctx, pingLimit, func(ctx context.Context) error { return q.Connect(ctx, theirs.QPs[column]) }); err != nil {
			return nil, err
		}
	}
	return values, nil
}
