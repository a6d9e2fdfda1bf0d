// Package ibgda sets up the queues through which a channel's owner posts to an
// mlx5 NIC itself, and lets goroutines use them. The data path is C, shared with
// kernels: see device/include/ibchan/mlx5_queue.h.
//
// It has not run on ConnectX, only on the model of package mlx5, alone and behind rdma-core's provider.
//
// # Design
//
// The owner builds the descriptor that it would hand a proxy, and encodes it in work requests (WQEs) of 64
// bytes. Up to 28 bytes of payload travel inline. A signal is a compare-and-swap behind the write, on the same
// queue pair. The owner waits for a read, since later requests could pass it.
//
// The queues come from plain verbs calls, and mlx5dv_init_obj exposes them in host memory. DEVX could put them
// in GPU memory, but it needs firmware commands that are encoded by hand, which only hardware could check. The
// price is that a kernel's stores and polls cross PCIe.
//
// Each descriptor gets a ticket, and only its last WQE asks for a completion. Companion queue pairs with a
// local counter would triple the queue pairs, and would add a loopback atomic to learn what the completion
// already says.
//
// An owner reads completions only when it needs room or flushes, so the host also looks for failures once a
// second. A device that fails without writing a completion is noticed only at the deadline.
package ibgda

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"sync"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
)

const (
	entryBytes = 64
	// A completion names its request by 16 bits, and covers up to two requests. In a longer queue, two entries might
	// have the same number.
	maxCQEs = 1 << 14
	// MaxDepth leaves a provider room to round up.
	MaxDepth = maxCQEs / 4
)

// Config describes the queue of one endpoint.
type Config struct {
	// Lanes gives each lane's NIC, and SinkKeys that NIC's local key to Sink.
	Lanes    []ib.DirectNIC
	SinkKeys []uint32
	Sink     uint64
	// Depth is the most descriptors outstanding, and Origin the number of the first.
	Depth  int
	Origin uint64
	// Expendable and Flush are as for a proxy's queue.
	Expendable bool
	Flush      func() error
	// Head is HeadBytes of zeroed host memory that the owner can reach.
	Head []byte
	// State is the owner's address for StateBytes of its own memory, to which the
	// caller copies [Queue.State].
	State uint64
	// Map returns the owner's address for the NIC's memory.
	Map func(memory []byte) (uint64, error)
	// MapDoorbell does so for a register, or returns zero to have [Queue.ServeRequests] ring.
	MapDoorbell func(queues ib.DirectQueues) (uint64, error)
}

// HeadBytes is the size of [Config.Head]: a QueueHead, and a word for each lane's
// requests to ring.
func HeadBytes(lanes int) int { return abi.Line + wholeLines(8*lanes) }

// StateBytes is the size of [Queue.State].
func StateBytes(lanes, depth int) int {
	return lanes*abi.SizeOf[abi.WorkQueue]() + wholeLines(8*ticketCount(depth))
}

func wholeLines(n int) int      { return (n + abi.Line - 1) / abi.Line * abi.Line }
func ticketCount(depth int) int { return 1 << bits.Len(uint(depth-1)) }

// A Queue is the queue pairs of one endpoint. They are closed with their NICs.
type Queue struct {
	cfg   Config
	head  *abi.QueueHead
	lanes []*lane
	view  []abi.WorkQueue

	flushTried uint64 // by ServeRequests

	mu sync.Mutex // guards the lanes' findings
}

type lane struct {
	qp     ib.DirectQP
	queues ib.DirectQueues
	// request is the address of the word by which the owner asks ServeRequests to ring, or zero if the owner rings itself. rung
	// is the value that ServeRequests last rang.
	request, rung uint64
	// settled is the entry of the newest completion, when the lane was last idle.
	settled int
	failure abi.Failure
}

// NewQueue creates the queue pairs and maps them for their owner.
func NewQueue(cfg Config) (*Queue, error) {
	if cfg.Depth > MaxDepth {
		return nil, fmt.Errorf("Geometry.QueueDepth is %d, and the limit is %d", cfg.Depth, MaxDepth)
	}
	q := &Queue{cfg: cfg, head: abi.At[abi.QueueHead](abi.Addr(cfg.Head))}
	q.head.Completed = cfg.Origin
	for i, nic := range cfg.Lanes {
		qp, err := nic.NewDirectQP(2 * cfg.Depth) // A write and a signal from each descriptor.
		if err != nil {
			return nil, err
		}
		l := &lane{qp: qp, queues: qp.Queues()}
		view, err := q.open(l, i)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", nic.Info().Name, err)
		}
		q.lanes, q.view = append(q.lanes, l), append(q.view, view)
	}
	first := &q.view[0]
	first.Completed, first.Lanes, first.Depth = cfg.Origin, uint32(len(q.lanes)), uint32(ticketCount(cfg.Depth))
	first.Tickets = cfg.State + uint64(len(abi.AsBytes(q.view)))
	if cfg.Expendable {
		first.Expendable = 1
	}
	return q, nil
}

func (q *Queue) open(l *lane, index int) (view abi.WorkQueue, err error) {
	r, cfg := l.queues, &q.cfg
	if err := checkRings(r, 2*cfg.Depth); err != nil {
		return view, err
	}
	view = abi.WorkQueue{
		Number: r.Number, Sink: cfg.Sink, SinkKey: cfg.SinkKeys[index],
		WQECount: uint32(len(r.WQEs) / entryBytes), Produced: uint64(binary.BigEndian.Uint32(r.SendRecord)),
		CQECount: uint32(len(r.CQEs) / entryBytes), Consumed: uint64(binary.BigEndian.Uint32(r.CQRecord)),
	}
	reach := func(memory []byte) (addr uint64) {
		if err == nil {
			addr, err = cfg.Map(memory)
		}
		return addr
	}
	view.WQEs, view.CQEs, view.CQRecord = reach(r.WQEs), reach(r.CQEs), reach(r.CQRecord)
	if err == nil {
		view.Doorbell, err = cfg.MapDoorbell(r)
	}
	if view.Doorbell != 0 {
		view.SendRecord = reach(r.SendRecord)
	} else {
		l.request = abi.Addr(cfg.Head) + uint64(abi.Line+8*index)
		view.Doorbell = l.request
	}
	return view, err
}

func checkRings(r ib.DirectQueues, depth int) error {
	wqes, cqes := len(r.WQEs)/entryBytes, len(r.CQEs)/entryBytes
	switch {
	case r.WQEBytes != entryBytes || r.CQEBytes != entryBytes:
		return fmt.Errorf("its requests have %d bytes and its completions %d; both must have %d", r.WQEBytes, r.CQEBytes, entryBytes)
	case min(wqes, cqes) < depth || cqes > maxCQEs || wqes&(wqes-1) != 0 || cqes&(cqes-1) != 0:
		return fmt.Errorf("asked for %d entries, it made queues of %d and %d", depth, wqes, cqes)
	case len(r.SendRecord) != 4 || len(r.CQRecord) != 4 || len(r.Doorbell) != 8:
		return errors.New("it reports no doorbell or no records")
	}
	return nil
}

// State returns what the owner's memory must hold at first.
func (q *Queue) State() []byte {
	state := make([]byte, StateBytes(len(q.lanes), q.cfg.Depth))
	copy(state, abi.AsBytes(q.view))
	return state
}

// WQEs counts the requests posted, given the owner's state as it is now.
func (q *Queue) WQEs(read func(addr uint64) (uint64, error)) (n uint64, err error) {
	for i := range q.view {
		produced, err := read(q.cfg.State + uint64(i*abi.SizeOf[abi.WorkQueue]()) + abi.ProducedOffset)
		if err != nil {
			return 0, err
		}
		n += produced - q.view[i].Produced
	}
	return n, nil
}

// Addresses returns the addresses of the queue pairs, by lane.
func (q *Queue) Addresses() (addresses [][]byte) {
	for _, l := range q.lanes {
		addresses = append(addresses, l.qp.Address())
	}
	return addresses
}

// Connect joins the queue to the one whose Addresses are remote.
func (q *Queue) Connect(ctx context.Context, remote [][]byte) error {
	if len(remote) != len(q.lanes) {
		return fmt.Errorf("the peer gave %d addresses for a queue of %d lanes", len(remote), len(q.lanes))
	}
	for i, l := range q.lanes {
		if err := l.qp.Connect(ctx, remote[i]); err != nil {
			return err
		}
	}
	return nil
}

// String describes the ends of the lanes, without repeats.
func (q *Queue) String() string {
	var distinct []string
	for _, l := range q.lanes {
		if s := l.qp.String(); !slices.Contains(distinct, s) {
			distinct = append(distinct, s)
		}
	}
	return strings.Join(distinct, "; ")
}
