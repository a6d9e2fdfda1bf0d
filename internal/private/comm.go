package private

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/reduce"
)

// Comm is the private side of a communicator.
type Comm struct {
	// Channels is set for host memory.
	Channels Channels
	// View is set for GPU memory.
	View *abi.Comm
	// Log is the communicator's logger, and Tuning the file that all its ranks have read.
	Log    *slog.Logger
	Tuning TuningFile
	// Sharers counts the ranks of the job that use this rank's GPU.
	Sharers int
	// Drain is the communicator's Wait, and then waits until the NICs have delivered what the kernels sent.
	Drain func(context.Context) error
	// BeginShrink is the start of Shrink: it checks the ranks, and aborts the communicator.
	BeginShrink func(exclude []int) error
	// Network returns what Connect has found out about the links.
	Network func() Network
	// NeedsFlush is [endpoint.Rank.NeedsFlush].
	NeedsFlush func(peer int) bool
	// PeerAddresses sets addrs[rank] to where each rank maps the start of span, this rank's own included, and reports whether it could.
	// It can if span is registered or the stream is capturing, and the peers can map the memory. The first call for some memory
	// waits up to a second for them, unless addrs is nil: that only asks whether to expect success.
	// The error is that of a communicator that has failed.
	//
	// The addresses stay valid until held is released, the kernels launched until then have ended, and the graphs that
	// captured those are destroyed. A kernel that gives a peer an address must not end, unless it fails, before
	// that peer has finished with the memory.
	PeerAddresses func(ctx context.Context, span gpu.Span, stream gpu.Stream, held Hold, addrs *[abi.LLRanks]uint64) (bool, error)
	// Mappings counts, for tests, this rank's buffers that all peers have mapped, and the mappings that it holds for peers.
	// A peer with the same process and GPU needs none.
	Mappings func() (lent, imported int)
	// AllocScratch returns n bytes of GPU memory with undefined contents. They last until the communicator ends, or until free
	// has been called, the kernels launched before that have ended, and the graphs that captured those are destroyed.
	AllocScratch func(n int) (_ gpu.Span, free func(), _ error)
	// CanFailOver reports whether any of the rank's links can fail over.
	CanFailOver func() bool
	// FlapPorts makes the rank's links fail over so many times while traffic flows, and returns then or when ctx ends.
	FlapPorts func(ctx context.Context, times int) (done int)
	// NeedsFirstPeers says that a kernel may use [endpoint.FirstPeers] without having prepared them, so Launch links them.
	NeedsFirstPeers atomic.Bool
	// Printed is the error that the communicator has written to stderr, if any.
	Printed atomic.Pointer[fault.Error]
}

// A TuningFile is the file that IBCHAN_TUNING names. Path is empty if it names none. Text is cut off just beyond MaxTuningBytes.
type TuningFile struct {
	Path string
	Text []byte
}

// MaxTuningBytes is the size of the largest tuning file.
const MaxTuningBytes = 32 << 20

// Hold stands for an *ibchan.Hold, which this package cannot name.
type Hold interface{ Release() }

// Network is what collectives choose by, beside the public topology. It is the same on all ranks, but for addresses.
type Network struct {
	// Rails has each rank's rail if the fabric joins only the NICs of one rail, and is otherwise nil. Ranks with equal
	// numbers can reach each other by RDMA, but for a pair that is cut. The numbers count from 0 in order of first
	// appearance. A host may have several ranks on a rail, or none. Do not change the slice.
	Rails []int
	// TCP says that the job's NICs are sockets, and HostsMapped that the ranks of each host all map each other.
	TCP, HostsMapped bool
	// FanoutRings has, by rank, the address at which this rank maps its fanout rings. It is nil if the job has none.
	FanoutRings []uint64
}

// ErrCallFailed marks the cause of an Abort that the library makes, and the program has not asked for.
var ErrCallFailed = errors.New("a call could not be finished")

// CallFailed gives cause that mark.
func CallFailed(cause error) error { return fault.New(ErrCallFailed, "%w", cause) }

// Channels has the methods of an ibchan.Comm of the same names, for any virtual channel.
type Channels interface {
	Sender(vc abi.VC, peer, channel int) (*channel.Sender, error)
	Receiver(vc abi.VC, peer, channel int) (*channel.Receiver, error)
	// AgreeWith is Agree for a built-in collective, which is compared only with the ranks that it lists.
	AgreeWith(ctx context.Context, call channel.Call, peers endpoint.Peers) (*channel.Agreement, error)
	// AgreeLL is [endpoint.Set.AgreeLL].
	AgreeLL(ctx context.Context, call *abi.Fingerprint, payloads [][]byte, lengths []int) (*endpoint.Agreement, error)
	// OutputStores is [endpoint.Set.OutputStores].
	OutputStores(n int) reduce.Stores
}

// Handle returns the argument of a kernel that drives a virtual channel, and may call ibchan::agree.
func (c *Comm) Handle(vc abi.VC) abi.Comm {
	if !c.NeedsFirstPeers.Load() {
		c.NeedsFirstPeers.Store(true)
	}
	return c.PreparedHandle(vc)
}

// PreparedHandle is Handle for a kernel that compares calls only with peers that it has prepared.
func (c *Comm) PreparedHandle(vc abi.VC) abi.Comm {
	handle := *c.View
	handle.VC = vc
	return handle
}

// A CommHolder is embedded in ibchan.Comm, and adds nothing to its API.
type CommHolder struct{ comm Comm }

func (h *CommHolder) heldComm() *Comm { return &h.comm }

// Of returns the private side of an *ibchan.Comm.
func Of(comm interface{ heldComm() *Comm }) *Comm { return comm.heldComm() }
