// Package endpoint is the state behind the types of package channel, and the protocol that goroutines
// run on it. Those types are defined as the ones here, so package ibchan makes them by conversion, and
// addresses and keys stay out of the API. Package channel documents the methods that it passes on.
package endpoint

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cma"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/loan"
	"github.com/ibchan/ibchan/proxy"
)

// Rank is what the channels, the kernels and the transport of one rank share.
type Rank struct {
	Rank     int
	Timeout  time.Duration
	Word     *fault.Word
	Geometry Geometry
	// Alone is as in wait.Backoff.
	Alone bool
	// Pool is nil if every peer is mapped.
	Pool *proxy.Pool
	// Links is by peer, and nil until Prepare has returned for that peer.
	Links   []atomic.Pointer[Link]
	Prepare func(ctx context.Context, peers ...int) error

	Log      CallLog
	Watchdog Watchdog
}

// NeedsFlush reports whether kernels see what a linked peer's NICs have written only after the host has flushed it.
func (r *Rank) NeedsFlush(peer int) bool { return r.Links[peer].Load().Row[0][0].NeedsFlush != 0 }

// A Watchdog asks peers about their calls, where no fingerprint would show a mismatch. Its methods do not block.
type Watchdog interface {
	// Alert follows a call that has sent to a peer without reading its fingerprint.
	Alert()
	// Ask is for a collective that has long waited for peer. The communicator soon fails if their calls differ.
	Ask(peer int)
	// Ahead is for a message that is long in coming. It returns the last built-in collective that the peer
	// had lately begun, with all that it had sent delivered, or nil.
	Ahead(peer int) *abi.Fingerprint
}

// Geometry is what the protocol needs of a channel.Geometry.
type Geometry struct{ Channels, Depth, QueueDepth, SlotBytes int }

// FirstPeers returns the peers that a rank compares every call without a plan with, and that its kernels need not prepare.
func FirstPeers(rank, size int) (peers []int) {
	for distance := 1; distance < size; distance++ {
		if size <= abi.SmallJob || distance == 1 || distance == size-1 {
			peers = append(peers, (rank+distance)%size)
		}
	}
	return peers
}

// Link joins a rank to one peer.
type Link struct {
	// Row and Queues are by [abi.Column]. A mapped peer has no queues or keys.
	Row    [][abi.VCs]abi.Endpoint
	Queues []Queue
	// Keys is by NIC.
	Keys []abi.Keys
	// Loans is nil unless the link's NICs can borrow buffers.
	Loans *loan.Rings
	// Process is nil unless the job has three ranks or more, the peer is mapped, and each can read the other's host memory.
	Process *cma.Process
	// Tallies is by column, for host memory.
	Tallies []Tally
}

// A Tally is a [abi.Tally] that goroutines keep, on a cache line of its own.
type Tally struct {
	Bytes, Posts, Stalls atomic.Uint64
	_                    [40]byte
}

// Count tallies a slot, a put or a signal. Only the end's owner calls it, so it needs no atomic addition, which would
// stall until the stores to the peer had taken effect.
func (t *Tally) Count(bytes uint64) {
	abi.Publish(&t.Bytes, t.Bytes.Load()+bytes)
	abi.Publish(&t.Posts, t.Posts.Load()+1)
}

// A Queue takes an endpoint's descriptors: a *proxy.Queue or an *ibgda.Queue.
type Queue interface {
	Addresses() [][]byte
	Connect(ctx context.Context, remote [][]byte) error
	Idle() bool
	String() string
}

// ErrNIC marks the errors of [FromNIC].
var ErrNIC = errors.New("a request to a NIC failed")

// FromNIC gives a NIC's error its kind.
func FromNIC(err error) error {
	kind := fault.ErrAborted
	if errors.Is(err, ib.RetriesExceeded) {
		kind = fault.ErrPeerLost
	}
	return fault.New(kind, "%w", fault.New(ErrNIC, "%w", err))
}

// Blame returns the error to report when a request to peer has failed with err.
func (r *Rank) Blame(peer int, err error) error {
	if r.Word.Left(peer) {
		return fault.PeerLeft(abi.AwaitedCompletion, peer)
	}
	return FromNIC(err)
}
