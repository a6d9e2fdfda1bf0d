package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/loan"
	"github.com/ibchan/ibchan/proxy"
	"github.com/ibchan/ibchan/trace"
)

// A network is this rank's NICs and proxies.
type network struct {
	ls        *Links
	fabric    ib.Fabric
	transport string
	refused   []ib.Refusal
	// lastResort says that there is no other kind of NIC to try.
	lastResort bool
	// rails and portNames are by rank, and nil unless rails were sought. unanswered says that no rank's ping was answered.
	rails      []int
	portNames  [][]string
	unanswered bool
	// unreachable says why peers have failed during Connect.
	unreachable map[int]error

	own      portSet
	borrowed []*portSet // guarded by the lock of the windows
	pool     *proxy.Pool
	direct   *direct // nil for IBRC
	memory   alloc.Closers

	// ports has the NICs of all the port sets.
	portsMu sync.Mutex
	ports   []*port

	// probeErrs is by peer, for links that are still being probed. linked tells them from those that have passed.
	probeErrs []atomic.Pointer[proxy.Error]
	linked    []atomic.Bool
}

func (ls *Links) newNetwork(fabrics []ib.Fabric, refused []ib.Refusal) *network {
	return &network{
		ls: ls, fabric: fabrics[0], transport: ls.cfg.NICTransport, refused: refused, lastResort: len(fabrics) == 1,
		unreachable: make(map[int]error), probeErrs: make([]atomic.Pointer[proxy.Error], ls.size()), linked: make([]atomic.Bool, ls.size()),
	}
}

func (n *network) open(ctx context.Context) (err error) {
	n.own.nics, err = n.openPorts(ctx, nil)
	return err
}

// openPorts opens those that are named, or with no names those that the fabric chooses.
func (n *network) openPorts(ctx context.Context, names []string) ([]ib.NIC, error) {
	cfg, addrs := &n.ls.cfg, n.ls.cfg.Mesh.LocalAddrs()
	return n.fabric.Open(ctx, ib.Member{
		Rank: cfg.Placement.WorldRank, Addr: addrs[0], OtherAddrs: addrs[1:], Secret: cfg.Mesh.Secret(),
		LocalRank: cfg.Placement.LocalRank, GPU: cfg.Device, Logger: cfg.Logger, Ports: names,
	})
}

// start keeps as many NICs as every rank has, and starts their proxies.
func (n *network) start(nics, ranksOnHost int) (err error) {
	ls := n.ls
	for _, spare := range n.own.nics[nics:] {
		err = errors.Join(err, spare.Close())
	}
	n.own.nics = n.own.nics[:nics]
	if err != nil {
		return err
	}
	if n.own.gpuAccess, err = ls.accessGPU(n.own.nics); err != nil {
		return err
	}
	n.watch(&n.own)
	// One core is left for the rank itself. A power of two shares out the usual
	// numbers of channels evenly.
	spare := runtime.GOMAXPROCS(0)/ranksOnHost - 1
	cfg := proxy.Config{
		// Goroutines help only the main pool, so the fallback's is never left to them.
		NICs: n.own.nics, Workers: cmp.Or(ls.cfg.Proxies, 1<<(bits.Len(uint(min(max(spare, 1), 4)))-1)), OnError: n.onError,
		Crowded: spare < 1 && ls.cfg.Proxies == 0 && ls.cfg.Device == nil && n.transport == IBRC && ls.self.Alone && n != ls.fallback,
		Helped:  ls.cfg.Proxies == 0 && n.takesLoans() && ls.self.Alone && n != ls.fallback,
	}
	if k := ls.cfg.Kernels; k != nil {
		cfg.Busy, cfg.Tight = k.Busy, spare <= cfg.Workers
	}
	if ls.cfg.Events != nil {
		cfg.OnDone = n.onDone
	}
	if n.pool, err = proxy.NewPool(cfg); err != nil || n.transport == IBRC {
		return err
	}
	return n.startDirect()
}

// takesLoans reports whether goroutines drive the channels, and every NIC is software that can borrow their buffers.
func (n *network) takesLoans() bool {
	return n.ls.cfg.Device == nil && n.transport == IBRC && !slices.ContainsFunc(n.own.nics, func(nic ib.NIC) bool {
		_, ok := nic.(loan.Borrower)
		return !ok
	})
}

func (n *network) mapping() ib.Routing {
	return ib.Routing{NICs: len(n.own.nics), QPsPerConnection: n.ls.cfg.QPsPerConnection}
}

func (n *network) isHeader(column int) bool {
	return abi.ChannelOf(column) == n.ls.self.Geometry.Channels
}

// routes lists the queue pairs of an endpoint, by lane.
func (n *network) routes(column int) []ib.Route {
	routes := n.mapping().Routes(abi.ChannelOf(column), direction(column))
	if n.isHeader(column) {
		return routes[:1]
	}
	return routes
}

// allRoutes lists the queue pairs to one peer.
func (n *network) allRoutes() (routes []ib.Route) {
	for column := range abi.Columns(n.ls.self.Geometry.Channels) {
		routes = append(routes, n.routes(column)...)
	}
	return routes
}

// reserve refuses more peers than the NICs have queue pairs for.
func (n *network) reserve(ports *portSet, more int) error {
	// The first NIC has the most queue pairs: it alone carries credits and fingerprints.
	each := len(slices.DeleteFunc(n.allRoutes(), func(r ib.Route) bool { return r.NIC != 0 }))
	peers := int(ports.peers.Add(int64(more)))
	if info := ports.nics[0].Info(); info.MaxQPs > 0 && peers*each > info.MaxQPs {
		return fmt.Errorf("%d peers need %d queue pairs on %s, whose limit is %d; use fewer Channels or QPsPerConnection",
			peers, peers*each, info.Name, info.MaxQPs)
	}
	return nil
}

func (n *network) onError(e *proxy.Error) {
	ls := n.ls
	if e.Interrupted {
		if f := ls.failovers.byPeer[e.Peer].Load(); f != nil {
			f.alarm()
		}
		return
	}
	if !n.linked[e.Peer].Load() {
		n.probeErrs[e.Peer].CompareAndSwap(nil, e)
		return
	}
	// A peer that has all it needs may close with credits still on their way to it.
	if !ls.self.Word.Left(e.Peer) {
		n.failed(e.Peer, e.Channel, fmt.Errorf("%s: %w", e.NIC, e.Err))
	}
}

// failed fails the communicator with a NIC's error, unless the loss of the peer explains it.
func (n *network) failed(peer, channel int, err error) {
	if n.ls.isLost(peer) {
		return
	}
	_ = n.ls.self.Word.Fail(&fault.Error{Op: "post", Rank: n.ls.self.Rank, Peer: peer, Channel: n.publicChannel(channel), Err: endpoint.FromNIC(err)})
}

// publicChannel numbers the header channel as users see it.
func (n *network) publicChannel(channel int) int {
	if channel == n.ls.self.Geometry.Channels {
		return fault.None
	}
	return channel
}

// stop ends the proxies, and closes the NICs unless the owners of channels, who
// may still be leaving, write to their memory.
func (n *network) stop() (err error) {
	if n.pool != nil {
		err = n.pool.Close()
	}
	if n.direct != nil {
		n.direct.stop()
		return err
	}
	return errors.Join(err, n.closeNICs())
}

func (n *network) closeNICs() (err error) {
	for _, ports := range n.borrowed {
		err = errors.Join(err, ports.closeNICs())
	}
	return errors.Join(err, n.own.closeNICs())
}

// Close frees what stop has left, once no channel has an owner.
func (n *network) Close() error {
	d := n.direct
	switch {
	case d == nil:
		return n.memory.Close()
	case n.ls.cfg.Device == nil:
		return errors.Join(n.closeNICs(), n.memory.Close())
	}
	return d.prober.Close(func() error {
		// The NICs' queues must stay mapped for as long as the GPU has them registered.
		cuda.WhenIdle(func() error { return errors.Join(d.mappings.Close(), n.closeNICs()) })
		return n.memory.Close()
	})
}

// nics returns the NICs in use.
func (ls *Links) nics() []ib.NIC {
	if ls.network == nil {
		return nil
	}
	return ls.network.own.nics
}

func (n *network) onDone(d proxy.Done) {
	n.ls.cfg.Events.Post(trace.Post{Peer: d.Peer, Channel: n.publicChannel(d.Channel), Bytes: int(d.Bytes), Start: d.Taken, Stop: time.Now()})
}
