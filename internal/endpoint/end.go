package endpoint

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/ibgda"
	"github.com/ibchan/ibchan/internal/loan"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/wait"
	"github.com/ibchan/ibchan/proxy"
)

// An owner admits one goroutine at a time, and none once retired, so that
// neither misuse nor Close can corrupt or unmap memory that a call is using.
type owner struct{ state atomic.Uint32 }

const (
	vacant = iota
	retired
	// taken has the virtual channel of the call added to it.
	taken
)

func (o *owner) take(vc abi.VC) bool { return o.state.CompareAndSwap(vacant, taken+uint32(vc)) }
func (o *owner) leave()              { o.state.Store(vacant) }
func (o *owner) isTaken() bool       { return o.state.Load() >= taken }
func (o *owner) retire() bool {
	return o.state.CompareAndSwap(vacant, retired) || o.state.Load() == retired
}

// A column is what the virtual channels of one (peer, channel, direction) share.
type column struct {
	owner         owner
	set           *Set
	peer, channel int
	tally         *Tally
	// Unless the peer is mapped, one of these takes the descriptors.
	queue    *proxy.Queue
	direct   *ibgda.Queue
	assisted bool
	keys     []abi.Keys
	// loans is nil unless the NIC can borrow buffers for the slots.
	loans *loan.Slots
	// These are as in abi.Endpoint.
	posted, completed uint64
	// cache is for a mapped peer.
	cache cacheProbe
}

func newColumn(s *Set, peer, channel, index int) *column {
	link := s.self.Links[peer].Load()
	first := &link.Row[index][0]
	c := &column{
		set: s, peer: peer, channel: channel, tally: &link.Tallies[index],
		keys: link.Keys, posted: first.Posted, completed: first.Completed,
	}
	if link.Queues != nil {
		c.queue, _ = link.Queues[index].(*proxy.Queue)
		c.direct, _ = link.Queues[index].(*ibgda.Queue)
		c.assisted = c.direct != nil && c.direct.Assisted()
	}
	return c
}

// An End is what senders, receivers and header channels have in common. Its methods and theirs mirror
// device/include/ibchan/cursor.cuh. It exports none, since they would be promoted to package channel's types.
type End struct {
	*column
	state abi.Endpoint
	vc    abi.VC
	// slots counts the slots of all the user's channels with the peer in this direction. It is nil on other VCs.
	slots *atomic.Uint64
	// unstarted is set while the end is in a [Batch], and is that batch's.
	unstarted *int
	// postedLengths has a bit for each of a sender's latest slots, which is set if its [abi.Length] took a descriptor.
	postedLengths uint32
}

// The alias keeps the embedded field out of the API.
type end = End

// advance goes on to the next slot.
func (e *End) advance() {
	e.state.Slot++
	if e.slots != nil {
		e.slots.Add(1)
	}
}

func (e *End) mapped() bool { return e.state.Queue == 0 }

func (e *End) errorIn(op string, cause error) *fault.Error {
	return &fault.Error{Op: op, Rank: e.set.self.Rank, Peer: e.peer, Channel: e.channel, Err: cause}
}

func (e *End) fail(op string, cause error) error {
	return e.set.self.Word.Fail(e.errorIn(op, cause))
}

// take makes the caller the owner, who must then leave.
func (e *End) take(ctx context.Context, op string) error {
	if e.column == nil {
		return fault.Invalid(op, fault.None, "the channel did not come from a communicator")
	}
	w := e.set.self
	if ctx == nil {
		return fault.NilContext(op, w.Rank)
	}
	if w.Word.Err() == nil && e.owner.take(e.vc) {
		return nil
	}
	if err := w.Word.Err(); err != nil {
		return err
	}
	if holder := e.owner.state.Load(); e.vc != abi.VCUser || holder >= taken && holder != taken+uint32(e.vc) {
		return e.fail(op, fault.New(fault.ErrMismatch,
			"a call of package collectives ran while another call on this rank was using this end of the channel"))
	}
	return e.errorIn(op, fault.New(fault.ErrInvalid, "this end of the channel is in use by another call"))
}

// TakeForStep makes the caller the owner of an end, for one slot of n bytes. Unless it fails, [Leave] must follow.
func TakeForStep(ctx context.Context, e *End, n int) error {
	const op = "step"
	if e == nil {
		return fault.Invalid(op, fault.None, "a channel is nil")
	}
	if err := e.take(ctx, op); err != nil {
		return err
	}
	if n < 1 || n > e.set.geometry.SlotBytes {
		e.owner.leave()
		return e.errorIn(op, fault.New(fault.ErrInvalid, "%d bytes do not make a slot, which holds from 1 to %d", n, e.set.geometry.SlotBytes))
	}
	return nil
}

// Leave gives up an end.
func Leave(e *End) { e.owner.leave() }

// check stops a call that never has to wait from outliving an error.
func (e *End) check(ctx context.Context, op string) error {
	if ctx.Err() != nil {
		return e.fail(op, context.Cause(ctx))
	}
	return e.set.self.Word.Err()
}

func (e *End) slotIndex() uint64  { return quick.Mod(e.state.Slot, uint64(e.set.geometry.Depth)) }
func (e *End) slotOffset() uint64 { return e.slotIndex() * uint64(e.set.geometry.SlotBytes) }

func (e *End) slot(n int) []byte { return abi.Bytes(e.state.Ring+e.slotOffset(), n) }
func (e *End) slotLane() uint32  { return uint32(quick.Mod(e.state.Slot, uint64(e.state.Lanes))) }

// dataReady is the counter of the next slot. Each lane has its own, or a fast one
// would vouch for a slow one.
func (e *End) dataReady() uint64 { return e.state.Counter + uint64(e.slotLane())*abi.Line }

// helps reports whether a proxy works for this end, so that a waiter can help it.
func (e *End) helps() bool { return e.queue != nil || e.assisted }

// nic is the NIC that carries a lane.
func (e *End) nic(lane uint32) int { return int(lane % e.state.NICs) }

// batchBytes is the size from which a write gains nothing by waiting for others.
const batchBytes = 32 << 10

// post enqueues a descriptor, and has a proxy start it unless more will soon follow.
func (e *End) post(d *proxy.Descriptor, old uint64) {
	e.enqueue(d, old)
	switch {
	case e.assisted:
		e.set.self.Pool.Wake()
	case e.queue == nil:
	case e.unstarted != nil:
		*e.unstarted += int(d.Bytes) + 1
	case d.Bytes >= batchBytes || !e.set.agreement.owner.isTaken():
		// A collective soon waits or ends, and its small posts then leave together.
		e.set.self.Pool.Offload()
	}
}

// enqueue follows awaitQueue, which has made sure of a free entry. Only a closed pool then refuses
// the descriptor, and the next call reports that. old is the value of the peer's counter before the signal.
func (e *End) enqueue(d *proxy.Descriptor, old uint64) {
	switch {
	case e.queue != nil:
		e.queue.TryPost(d)
	case d.Lane&proxy.Read == 0:
		e.direct.Post((*abi.Descriptor)(d), old, e.posted)
	default:
		d.Lane &^= proxy.Read
		e.direct.PostRead((*abi.Descriptor)(d), e.posted)
	}
	e.posted++
}

// awaitQueue waits until fewer than limit descriptors are outstanding.
func (e *End) awaitQueue(ctx context.Context, op string, limit int) error {
	if e.mapped() {
		return nil
	}
	return e.awaitCached(ctx, op, e.state.Queue, e.posted+1-uint64(limit), &e.completed, abi.AwaitedCompletion)
}

// awaitCached spares a look at the counter, and so a cache miss, if its value as
// last seen will do.
func (e *End) awaitCached(ctx context.Context, op string, counter, want uint64, seen *uint64, awaited abi.Awaited) error {
	if abi.Reached(*seen, want) {
		return nil
	}
	if err := e.await(ctx, op, counter, want, awaited); err != nil {
		return err
	}
	*seen = abi.Counter(counter).Load()
	return nil
}

// mappedSpins polls of a counter take about a microsecond.
const mappedSpins = 2000

// await waits until a counter reaches want. What its writer did before raising
// it is then visible.
func (e *End) await(ctx context.Context, op string, addr, want uint64, awaited abi.Awaited) error {
	// A round of spins takes about a microsecond, whether it polls the counter or helps the proxy.
	spins, w, counter := mappedSpins, e.set.self, abi.Counter(addr)
	if !e.mapped() {
		spins = 4
	}
	backoff := wait.Backoff{Alone: w.Alone}
	var cause error
	for first := true; ; first = false {
		for range spins {
			if abi.Reached(counter.Load(), want) {
				return nil
			}
			if e.helps() {
				w.Pool.Help()
			}
			if e.direct != nil && awaited == abi.AwaitedCompletion {
				if err := e.direct.Poll(e.posted); err != nil {
					return e.fail(op, w.Blame(e.peer, err))
				}
			}
		}
		if !e.helps() && w.Pool.NeedsHelp() {
			w.Pool.Help() // The mapped peer may be waiting for what this rank has posted to another.
		}
		// The wait fails only after one more poll, since a peer may deliver and then leave.
		if cause != nil {
			return e.fail(op, cause)
		}
		if err := w.Word.Err(); err != nil {
			return err
		}
		if first {
			e.tally.Stalls.Add(1)
		}
		cause = e.checkWait(ctx, awaited, backoff.Pause())
	}
}

// checkWait returns why a wait that has lasted so long must end, or nil.
func (e *End) checkWait(ctx context.Context, awaited abi.Awaited, waited time.Duration) error {
	w := e.set.self
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("%v: %w", awaited, context.Cause(ctx))
	case w.Word.Gone(e.peer):
		return fault.PeerLeft(awaited, e.peer)
	case waited > w.Timeout:
		return fault.TimedOut(awaited, e.peer, w.Timeout)
	case waited < abi.StallTime:
	case abi.StallOf(e.vc, awaited) == abi.StallMessage:
		if call := w.Watchdog.Ahead(e.peer); call != nil && int32(call.Sequence-w.Log.Latest().Call.Sequence) > 0 {
			return fault.PeerAhead(awaited, e.peer, call)
		}
	case e.vc == abi.VCCollective:
		w.Watchdog.Ask(e.peer)
	}
	return nil
}
