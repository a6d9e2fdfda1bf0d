package transport

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/ibgda"
	"github.com/ibchan/ibchan/internal/wait"
)

// inspectEvery is how soon the host finds a failed request that its owner has not polled for. Looking
// more often would take idle ranks over 1% of a core.
const inspectEvery = 10 * wait.MaxNap

// direct is what a network has beside its NICs if it serves IBGDA.
type direct struct {
	prober ibgda.Prober
	// mappings are of the NICs' queues into the GPU.
	mappings alloc.Closers
	assisted atomic.Uint64

	stopWatch chan struct{}
	watcher   sync.WaitGroup
}

// checkDirect says why some ports cannot serve IBGDA.
func (n *network) checkDirect(ports *portSet) error {
	if len(ports.nics) == 0 {
		return nil
	}
	for _, nic := range ports.nics {
		d, ok := nic.(ib.DirectNIC)
		if !ok {
			return fmt.Errorf("it needs an mlx5 device (ConnectX), and the NIC is %s", n.fabric.Name())
		}
		if err := d.CheckDirect(); err != nil {
			return err
		}
	}
	return ibgda.Check()
}

func (n *network) startDirect() (err error) {
	d := &direct{stopWatch: make(chan struct{})}
	if d.prober, err = ibgda.NewProber(n.ls.cfg.Device); err != nil {
		return err
	}
	n.direct = d
	d.watcher.Go(n.watchCompletions)
	return nil
}

// reach returns the address at which the owners of channels see a NIC's memory.
func (n *network) reach(memory []byte, register bool) (uint64, error) {
	device := (*cuda.Device)(n.ls.cfg.Device)
	if device == nil {
		return abi.Addr(memory), nil
	}
	open := device.MapHost
	if register {
		open = device.MapIO
	}
	m, err := open(memory)
	if err != nil {
		return 0, err
	}
	n.direct.mappings.Add(m)
	return uint64(m.Ptr()), nil
}

// tend has a proxy ring q's doorbells and answer its requests for a flush.
func (n *network) tend(q *ibgda.Queue, worker, peer, column int) {
	chore := func() bool {
		rung, flushed, err := q.ServeRequests()
		if rung > 0 {
			n.direct.assisted.Add(uint64(rung))
		}
		if err != nil {
			n.failed(peer, abi.ChannelOf(column), err)
		}
		return rung > 0 || flushed
	}
	for _, request := range q.Requests() {
		n.pool.Watch(worker, request, chore)
	}
}

// watchCompletions reports the failures that no owner has come across.
func (n *network) watchCompletions() {
	found := make(chan struct{}, 1)
	defer wait.Watch(inspectEvery, func() (failed bool) {
		n.eachFailure(func(int, int, error) { failed = true })
		return failed
	}, found)()
	for {
		select {
		case <-found:
			n.inspect()
		case <-n.direct.stopWatch:
			return
		}
	}
}

func (n *network) inspect() { n.eachFailure(n.failed) }

func (n *network) eachFailure(f func(peer, channel int, err error)) {
	n.ls.eachDirectQueue(func(peer, column int, q *ibgda.Queue) {
		if _, err := q.Inspect(); err != nil && !n.ls.self.Word.Left(peer) {
			f(peer, abi.ChannelOf(column), err)
		}
	})
}

func (ls *Links) eachDirectQueue(f func(peer, column int, q *ibgda.Queue)) {
	for peer := range ls.self.Links {
		link := ls.self.Links[peer].Load()
		for column := 0; link != nil && column < len(link.Queues); column++ {
			if q, ok := link.Queues[column].(*ibgda.Queue); ok {
				f(peer, column, q)
			}
		}
	}
}

func (d *direct) stop() {
	close(d.stopWatch)
	d.watcher.Wait()
}

// CountDirect returns the WQEs that owners have written for IBGDA, and the doorbells that proxies have rung for them.
func (ls *Links) CountDirect() (wqes, assisted uint64, err error) {
	if ls.network != nil && ls.network.direct != nil {
		assisted = ls.network.direct.assisted.Load()
	}
	ls.eachDirectQueue(func(_, _ int, q *ibgda.Queue) {
		n, failure := q.WQEs(func(addr uint64) (uint64, error) { return alloc.BlockAt(ls.cfg.Device, addr, 8).ReadWord(0) })
		wqes, err = wqes+n, errors.Join(err, failure)
	})
	return wqes, assisted, err
}
