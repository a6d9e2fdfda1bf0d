package transport

import (
	"context"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/ibgda"
)

// ibgdaQueues gives each endpoint of a link queue pairs that its owner drives.
type ibgdaQueues struct {
	*nicAttempt
	queues        []*ibgda.Queue
	heads, states alloc.Block
	// unmapped is why the owner cannot ring, once a doorbell has been refused.
	unmapped error
	modelled bool
}

func (a *ibgdaQueues) create() (err error) {
	ls, g := a.ls, a.ls.self.Geometry
	if need, limit := max(g.SlotBytes, int(abi.FingerprintBytes)), a.ports.maxMessage(); need > limit {
		return fmt.Errorf("a slot takes a message of %d bytes, and the NIC's limit is %d; use a smaller ChannelBytes", need, limit)
	}
	if a.heads, err = alloc.Host(&a.n.memory, ls.cfg.Device, a.columns()*ibgda.HeadBytes(a.shape.Lanes)); err != nil {
		return err
	}
	stateBytes := ibgda.StateBytes(a.shape.Lanes, g.QueueDepth)
	image := make([]byte, a.columns()*stateBytes)
	if a.states, err = alloc.Private(&a.n.memory, ls.cfg.Device, len(image)); err != nil {
		return err
	}
	for column := range a.columns() {
		q, err := a.newQueue(column)
		if err != nil {
			return err
		}
		copy(image[column*stateBytes:], q.State())
		a.queues, a.Queues = append(a.queues, q), append(a.Queues, q)
		a.n.tend(q, a.worker(column), a.peer, column)
	}
	return a.states.Write(0, image)
}

func (a *ibgdaQueues) bind(column int, e *abi.Endpoint) {
	e.Queue, e.WorkQueues = a.heads.Part(column, a.columns()).Addr(), a.states.Part(column, a.columns()).Addr()
	e.MaxPut = uint32(a.ports.maxMessage())
}

func (a *ibgdaQueues) newQueue(column int) (*ibgda.Queue, error) {
	cfg := ibgda.Config{
		Sink: a.memory.Addr() + abi.Sink, Depth: a.ls.self.Geometry.QueueDepth, Origin: a.ls.cfg.Origin,
		Expendable: isExpendable(column), Flush: a.flush(column),
		Head: a.heads.Part(column, a.columns()).Host, State: a.states.Part(column, a.columns()).Addr(),
		Map: func(memory []byte) (uint64, error) { return a.n.reach(memory, false) }, MapDoorbell: a.mapDoorbell,
	}
	for _, route := range a.n.routes(column) {
		cfg.Lanes = append(cfg.Lanes, a.ports.nics[route.NIC].(ib.DirectNIC))
		cfg.SinkKeys = append(cfg.SinkKeys, a.Keys[route.NIC].LocalControl)
	}
	return ibgda.NewQueue(cfg)
}

// mapDoorbell returns zero if a proxy is to ring.
func (a *ibgdaQueues) mapDoorbell(rings ib.DirectQueues) (addr uint64, _ error) {
	cfg := &a.ls.cfg
	a.modelled = a.modelled || rings.Modelled
	if cfg.Doorbell == assistedDoorbell || a.unmapped != nil {
		return 0, nil //nolint:nilerr // That refusal has been accepted, for all doorbells of the link.
	}
	if cfg.MapDoorbell != nil {
		addr, a.unmapped = cfg.MapDoorbell(rings)
	} else {
		addr, a.unmapped = a.n.reach(rings.Doorbell, !rings.Modelled)
	}
	if a.unmapped != nil && cfg.Doorbell == directDoorbell {
		return 0, fmt.Errorf("map the doorbell: %w", a.unmapped)
	}
	return addr, nil
}

func (a *ibgdaQueues) probe(ctx context.Context) error {
	for column, q := range a.queues {
		for i, d := range a.probes(column) {
			if err := a.n.direct.prober.Probe(q, d, a.ls.cfg.Origin+uint64(i), a.pacer(ctx, q)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (a *ibgdaQueues) describe(p *Path) {
	p.Modelled, p.Doorbell = a.modelled, directDoorbell
	if slices.ContainsFunc(a.queues, (*ibgda.Queue).Assisted) {
		p.Doorbell = assistedDoorbell
	}
	if a.unmapped != nil {
		p.Refused = append(p.Refused, ib.Refusal{What: "direct doorbell", Reason: a.unmapped.Error()})
	}
}
