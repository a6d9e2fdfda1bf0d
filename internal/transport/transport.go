// Package transport links one rank to its peers. For each peer it chooses the best path that the
// configuration allows (nvl, or ibrc or ibgda on the best kind of NIC), makes the link, probes it with a
// round trip, and publishes it to channels and kernels. It also opens windows to the linked peers.
package transport

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/tcp"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/events"
	"github.com/ibchan/ibchan/internal/fabric"
	"github.com/ibchan/ibchan/nvl"
	"github.com/ibchan/ibchan/proxy"
)

// These are the values of ibchan's Transport, Doorbell and Memory.
const (
	NVL   = "nvl"
	IBRC  = "ibrc"
	IBGDA = "ibgda"

	directDoorbell, assistedDoorbell = "direct", "assisted"
	hostMemory, gpuMemory            = "host", "gpu"
)

// Config is what [Links] need of their rank. Fields that ibchan.Config has too mean the same here.
type Config struct {
	Mesh      Mesh
	Roster    Roster
	Placement Placement
	// Shape is that of a link with one lane for each channel.
	Shape            abi.Shape
	QPsPerConnection int //nolint:revive // QPs is a plural, not queries per second.
	// Origin is the value at which all counters start.
	Origin uint64

	// UseNVL allows nvl. NICTransport is IBRC or IBGDA for the other peers, or empty if they are an error.
	UseNVL       bool
	NICTransport string
	// Fabrics are the kinds of NIC to try, best first. A pair that the job's kind cannot join takes the next.
	Fabrics         []ib.Fabric
	Doorbell, Rings string
	// MapDoorbell, if set, replaces the driver's way of mapping a NIC's doorbell for the owners of channels.
	MapDoorbell func(ib.DirectQueues) (addr uint64, err error)
	Proxies     int
	NoFailover  bool
	// FailbackTime is as in private.Options.
	FailbackTime time.Duration
	// Rail is [Links.Rail] of the communicator that this one is made from. If all ranks have one, none is sought.
	Rail *int
	// NoMulticast, if set, is why multicast must not be tried.
	NoMulticast string
	// LossIsLeave is as in private.Options.
	LossIsLeave bool
	// A fall to tcp gets a warning if any rank's Sysfs has RDMA ports, unless WarnedOfTCP says that one was given.
	Sysfs       fabric.Sysfs
	WarnedOfTCP *atomic.Bool

	// These are set for GPU memory. RDMA is what Device offers a NIC, and GPUs is by rank.
	Device  *gpu.Device
	RDMA    gpu.RDMA
	GPUs    []gpu.UUID
	Kernels Kernels
	// GPUSettings limit what may reach Device's memory.
	GPUSettings fabric.GPUSettings

	// Memory gets all that the links allocate. Its owner closes it after [Links.Stop], once nothing uses a link.
	Memory *alloc.Closers
	// Working ends with the communicator's first error. Fail fails the communicator, and returns that error.
	Working context.Context
	Fail    func(op string, err error) error
	// EndPhase is told as each phase of Connect ends.
	EndPhase func(name string)
	Logger   *slog.Logger
	// Events is nil without a profiler.
	Events *events.Collector
}

// Kernels is what links need of a *gpurt.Runtime.
type Kernels interface {
	Allocate(nics int) error
	Upload(peer int, link *endpoint.Link) error
	Busy() bool
	CollectFault()
	Done() *cuda.Event
}

// Links are one rank's links to its peers, and its windows.
type Links struct {
	cfg  Config
	self *endpoint.Rank
	// links is by peer, and valid once that peer's link is in self.
	links       []*link
	topology    Topology
	hostsMapped bool
	gpuPaths    gpuPaths
	fanoutRings []uint64
	// granule is the unit of size of multicast objects.
	granule   int
	late      lateLinks
	failovers failovers
	windows   windows
	buffers   buffers

	// server offers memory to the peers whose own servers are in addresses.
	server    *nvl.Server
	listenErr error
	addresses []string
	// network is nil if no peer needs one. fallback is for the peers that it cannot reach, and is nil if there is no other kind of NIC.
	network, fallback *network
}

// Init must be called before the control links are made, so that they can call OnNotify. Links are published in self.
func (ls *Links) Init(self *endpoint.Rank) {
	ls.self = self
	ls.links, ls.addresses = make([]*link, ls.size()), make([]string, ls.size())
	ls.failovers.byPeer = make([]atomic.Pointer[failover], ls.size())
	ls.late.ready, ls.late.done = make(chan struct{}), make(map[int]chan struct{})
}

func (ls *Links) size() int { return len(ls.self.Links) }

// Connect makes the first links and settles the topology. All ranks call it, and it ends with a barrier.
func (ls *Links) Connect(ctx context.Context, cfg Config) error {
	ls.cfg = cfg
	if err := ls.linkFirst(ctx); err != nil {
		return err
	}
	if err := ls.mapFanoutRings(ctx); err != nil {
		return err
	}
	if err := ls.cfg.Mesh.Barrier(ctx); err != nil {
		return err
	}
	if ls.server != nil {
		ls.server.Withdraw(fanoutKey)
	}
	ls.cfg.EndPhase("barrier")
	err := ls.settleMulticast(ctx)
	if isRefused(err) {
		ls.topology.NoMulticast = err.Error()
		ls.cfg.Logger.Debug("not using multicast", "reason", err)
		return nil
	}
	ls.topology.Multicast = err == nil
	return err
}

// Topology is an ibchan.Topology.
type Topology struct {
	Hosts             []int
	Mapped, Multicast bool
	NoMulticast       string
}

// Topology returns what Connect has settled. The caller must not change it.
func (ls *Links) Topology() Topology { return ls.topology }

// findHosts settles which ranks share a host, given the links that have been tried by nvl.
func (ls *Links) findHosts(ctx context.Context, links []*link) error {
	var mine []int
	for _, l := range links {
		if l.path.Transport == NVL {
			mine = append(mine, l.path.Peer)
		}
	}
	mapped, err := Gather(ctx, ls.cfg.Mesh, mine)
	if err != nil {
		return err
	}
	ls.topology = Topology{
		Hosts:  ls.cfg.Roster.Hosts(mapped),
		Mapped: !slices.ContainsFunc(mapped, func(peers []int) bool { return len(peers) < ls.size()-1 }),
	}
	ls.hostsMapped = true
	for _, ranks := range groups(ls.topology.Hosts) {
		ls.hostsMapped = ls.hostsMapped && !slices.ContainsFunc(ranks, func(rank int) bool { return len(mapped[rank]) < len(ranks)-1 })
	}
	return ls.settleGPUPaths(ctx)
}

// HostsMapped reports whether Connect has linked all ranks of each host by nvl.
func (ls *Links) HostsMapped() bool { return ls.hostsMapped }

// OnTCP reports whether the job as a whole has taken the tcp NIC.
func (ls *Links) OnTCP() bool { return ls.network != nil && ls.network.isTCP() }

func (n *network) isTCP() bool { return n.fabric.Name() == tcp.Fabric{}.Name() }

func (ls *Links) spansHosts() bool { return slices.Max(ls.topology.Hosts) > 0 }

// Wake tells the proxies that a kernel has been launched.
func (ls *Links) Wake() {
	for _, n := range [...]*network{ls.network, ls.fallback} {
		if n != nil && n.pool != nil {
			n.pool.Wake()
		}
	}
}

// CountDescriptors returns how many the proxies have taken.
func (ls *Links) CountDescriptors() uint64 {
	return ls.sumProxies(func(s proxy.Stats) uint64 { return s.Descriptors })
}

func (ls *Links) sumProxies(field func(proxy.Stats) uint64) (count uint64) {
	for _, n := range [...]*network{ls.network, ls.fallback} {
		if n != nil && n.pool != nil {
			count += field(n.pool.Stats())
		}
	}
	return count
}

// Idle reports whether all that has been posted has reached its peer.
func (ls *Links) Idle() bool {
	for peer := range ls.self.Links {
		if !ls.IdleTo(peer) {
			return false
		}
	}
	return true
}

// IdleTo is Idle for one peer.
func (ls *Links) IdleTo(peer int) bool {
	link := ls.self.Links[peer].Load()
	if link == nil || ls.self.Word.Left(peer) {
		return true
	}
	for column, q := range link.Queues {
		// Credits would only let the peer send what this rank will never read.
		if !isExpendable(column) && !q.Idle() {
			ls.network.inspect() // It may have failed, with nobody looking.
			return false
		}
	}
	return true
}

// Stop ends all that touches the links' memory in the background. It follows WaitForLate.
func (ls *Links) Stop() error {
	ls.failovers.stop()
	var errs []error
	if ls.server != nil {
		errs = append(errs, ls.server.Close())
	}
	for _, n := range [...]*network{ls.network, ls.fallback} {
		if n != nil {
			errs = append(errs, n.stop())
			ls.cfg.Memory.Add(n)
		}
	}
	return errors.Join(errs...)
}
