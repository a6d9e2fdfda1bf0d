package collectives

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/abi"
)

// A Transfer is a message for [Group.SendRecv]. It only names its buffer, which is in use
// during such a call as [Group] says. It may be given to any number of calls.
type Transfer struct {
	buffer   ibchan.Buffer
	peer     int
	receives bool
}

// Send returns a transfer of src to peer.
func Send(peer int, src ibchan.Buffer) Transfer { return Transfer{src, peer, false} }

// Recv returns a transfer from peer into dst.
func Recv(peer int, dst ibchan.Buffer) Transfer { return Transfer{dst, peer, true} }

// SendRecv carries out any number of transfers side by side, so that ranks can all send and
// receive at once. Only the ranks that they name take part. Between two ranks, sends match
// receives in order, however they are grouped, and each pair must have as many bytes. No transfer
// waits for one with another peer, or in the other direction. A rank's transfers with itself
// must match within the call.
//
// Transfers are independent of collectives: a short send ends without its receive, which may
// come after any number of them. A send waits once the rings to its peer are full.
func (g *Group) SendRecv(ctx context.Context, transfers ...Transfer) error {
	const op = "sendrecv"
	if err := g.enter(ctx, op); err != nil {
		return err
	}
	defer g.leave()
	// A copy lets the caller's slice stay on its stack.
	g.transfers = append(g.transfers[:0], transfers...)
	defer clear(g.transfers) // They would keep the caller's buffers alive.
	if err := g.checkTransfers(); err != nil {
		return g.invalid(op, err)
	}
	return g.transfer(ctx, &channel.Call{Collective: op, Protocol: channel.Simple}, abi.VCTransfer)
}

// checkTransfers also makes the schedule.
func (g *Group) checkTransfers() error {
	for i := range g.transfers {
		t := &g.transfers[i]
		if t.peer < 0 || t.peer >= g.comm.Size() {
			return fmt.Errorf("transfer %d: there is no rank %d among %d", i, t.peer, g.comm.Size())
		}
		if err := checkBuffer(g.comm, &g.held, &t.buffer); err != nil {
			return fmt.Errorf("transfer %d: %w", i, err)
		}
	}
	g.schedule.make(g.transfers, g.comm.Rank(), g.comm.Size())
	if err := g.schedule.checkOwn(); err != nil || g.unchecked {
		return err
	}
	return g.schedule.checkOverlaps()
}

// AllToAllV is AllToAll with uneven parts: sendCounts[r] elements of src go to rank
// r, and recvCounts[r] of dst come from it. Parts lie end to end in rank order. It
// does not work in place. Its algorithms are [Direct] and [TwoLevel]. [Auto] chooses by the job
// alone, since a rank knows only its own counts.
func (g *Group) AllToAllV(ctx context.Context, dst, src ibchan.Buffer, recvCounts, sendCounts []int) error {
	const op = "alltoallv"
	if err := g.enter(ctx, op); err != nil {
		return err
	}
	defer g.leave()
	c := call{entry: entryOf(plan.AllToAll, true), typ: src.Type()}
	if err := g.choose(&c); err != nil {
		return g.invalid(op, err)
	}
	if err := checkAllToAllV(g.comm, &g.held, &dst, &src, recvCounts, sendCounts); err != nil {
		return g.invalid(op, err)
	}
	description := channel.Call{
		Collective: op, Algorithm: c.algorithm.String(), Type: c.typ.String(), ElementBytes: uint8(c.typ.Size()), Protocol: channel.Simple,
	}
	if c.algorithm == TwoLevel {
		c.dst, c.src = dst, src
		return g.relay(ctx, &description, &c, recvCounts, sendCounts)
	}
	if g.host != nil && g.host.fitsUnevenLL(recvCounts, sendCounts, c.typ.Size()) {
		to, from := partsOf(dst, recvCounts), partsOf(src, sendCounts)
		return g.ended(op, g.host.runUnevenLL(ctx, &description, &to, &from))
	}
	g.transfers = g.transfers[:0]
	defer func() { clear(g.transfers) }() // They would keep the caller's buffers alive.
	received, sent := 0, 0
	for peer := range g.comm.Size() {
		g.transfers = append(g.transfers, Send(peer, src.Slice(sent, sendCounts[peer])), Recv(peer, dst.Slice(received, recvCounts[peer])))
		received, sent = received+recvCounts[peer], sent+sendCounts[peer]
	}
	g.schedule.make(g.transfers, g.comm.Rank(), g.comm.Size())
	return g.transfer(ctx, &description, abi.VCCollective)
}

func checkAllToAllV(comm *ibchan.Comm, held *holder, dst, src *ibchan.Buffer, recvCounts, sendCounts []int) error {
	if err := checkBuffers(comm, held, dst, src); err != nil {
		return err
	}
	if err := checkCounts("recvCounts", recvCounts, comm.Size(), "dst", dst); err != nil {
		return err
	}
	if err := checkCounts("sendCounts", sendCounts, comm.Size(), "src", src); err != nil {
		return err
	}
	if rank := comm.Rank(); recvCounts[rank] != sendCounts[rank] {
		return fmt.Errorf("rank %d sends itself %d elements and receives %d", rank, sendCounts[rank], recvCounts[rank])
	}
	if dst.Overlaps(*src) {
		return errors.New("dst overlaps src, and uneven parts cannot be exchanged in place")
	}
	return nil
}

// transfer carries out the schedule. On VCCollective the ranks must first agree on call.
func (g *Group) transfer(ctx context.Context, call *channel.Call, vc abi.VC) error {
	if err := g.comm.Prepare(ctx, g.schedule.peers...); err != nil {
		return err
	}
	return g.began(ctx, call.Collective, func() error {
		if g.host != nil {
			return g.host.transfer(ctx, call, vc, &g.schedule)
		}
		launch, host := g.launch, g.hostOf[g.comm.Rank()]
		launch.MappedPeers = g.hostsMapped && !slices.ContainsFunc(g.schedule.peers, func(peer int) bool { return g.hostOf[peer] != host })
		return g.gpu.runTransfers(call, vc, &g.schedule, launch)
	})
}
