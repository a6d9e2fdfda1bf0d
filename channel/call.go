package channel

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/layout"
	"github.com/ibchan/ibchan/proxy"
)

// A Call describes a collective call by all that ranks must agree on. Fields
// that mean nothing to a collective stay zero.
type Call struct {
	// Only the first 16 bytes of Collective are compared, 8 of Plan and of Type,
	// and 4 of Op.
	Collective, Plan, Type, Op string
	Count, Root, Channels      int
}

// A Fingerprint is a [Call] with the layout of ibchan::Fingerprint.
type Fingerprint struct{ f layout.Fingerprint }

// Fingerprint returns the call as a kernel's argument, for ibchan::agree.
func (c *Call) Fingerprint() Fingerprint {
	f := layout.Fingerprint{Count: uint64(c.Count), Root: int32(c.Root), Channels: uint16(c.Channels)}
	copy(f.Collective[:], c.Collective)
	copy(f.Plan[:], c.Plan)
	copy(f.Type[:], c.Type)
	copy(f.Op[:], c.Op)
	return Fingerprint{f}
}

// An Audience is whom a rank compares a call with. It must include every rank
// that the call receives from.
type Audience uint8

const (
	// Neighbours are the next rank and the previous.
	Neighbours Audience = iota
	// Everyone is all other ranks.
	Everyone
)

// An Agreement is the check, for one collective call, that peers are making the
// same call. Its messages travel beside the call's first data.
type Agreement struct {
	set     *Set
	owner   owner
	peers   [Everyone + 1][]*mail
	mine    layout.Fingerprint
	pending []*mail
}

// mailTo links an audience on first use.
func (a *Agreement) mailTo(ctx context.Context, audience Audience) ([]*mail, error) {
	w := a.set.wiring
	size := len(w.Links)
	if a.peers[audience] != nil || size == 1 {
		return a.peers[audience], nil
	}
	var ranks []int
	for distance := 1; distance < size; distance++ {
		if audience == Everyone || distance == 1 || distance == size-1 {
			ranks = append(ranks, (w.Rank+distance)%size)
		}
	}
	if err := w.Prepare(ctx, ranks...); err != nil {
		return nil, err
	}
	var mails []*mail
	for _, rank := range ranks {
		e, err := a.set.endsTo(rank)
		if err != nil {
			return nil, err
		}
		mails = append(mails, &e.mail)
	}
	a.peers[audience] = mails
	return mails, nil
}

// Begin numbers a collective call and tells the audience of it. Unless it fails,
// the caller must call End; until then, other calls of Begin are refused.
func (s *Set) Begin(ctx context.Context, call *Call, audience Audience) (*Agreement, error) {
	a, w := &s.agreement, s.wiring
	switch {
	case w == nil:
		return nil, fault.Invalid(opCall, fault.None, "the channels did not come from a communicator")
	case ctx == nil:
		return nil, fault.NilContext(opCall, w.Rank)
	case call == nil || audience > Everyone:
		return nil, fault.Invalid(opCall, w.Rank, "there is no call, or no such audience")
	case ctx.Err() != nil:
		return nil, w.Word.Fail(fault.At(opCall, w.Rank, context.Cause(ctx)))
	}
	if err := w.Word.Err(); err != nil {
		return nil, err
	}
	if !a.owner.take() {
		if err := w.Word.Err(); err != nil {
			return nil, err
		}
		return nil, fault.Invalid(opCall, w.Rank, "another collective is running on this communicator")
	}
	mails, err := a.mailTo(ctx, audience)
	if err != nil {
		a.owner.leave()
		return nil, err
	}
	sequence := a.mine.Sequence + 1
	a.mine, a.pending = call.Fingerprint().f, mails
	a.mine.Sequence = sequence
	for _, m := range a.pending {
		if err := m.announce(ctx, &a.mine); err != nil {
			a.pending = nil
			a.owner.leave()
			return nil, err
		}
	}
	return a, nil
}

// Verify waits for the audience to begin, and fails the communicator if any
// rank's call differs. A collective may first send one slot on each channel. It
// must verify before it receives or sends more, either of which could wait for
// ever on a rank that disagrees. Calls after the first cost nothing.
func (a *Agreement) Verify(ctx context.Context) error {
	for ; len(a.pending) > 0; a.pending = a.pending[1:] {
		if err := a.pending[0].verify(ctx, &a.mine); err != nil {
			a.pending = nil
			return err
		}
	}
	return nil
}

// End verifies the call, if that has not been done, and ends it.
func (a *Agreement) End(ctx context.Context) error {
	defer a.owner.leave()
	return a.Verify(ctx)
}

const opCall = "collective"

// mail carries fingerprints to and from one peer. Its two boxes need no credits:
// a rank refills one only after the peer's next fingerprint, which the peer sends
// only after reading that box.
type mail struct{ endpoint }

func (m *mail) boxOffset() uint64 { return m.state.Slot % layout.Mailboxes * layout.MailboxBytes }

func (m *mail) announce(ctx context.Context, mine *layout.Fingerprint) error {
	if err := m.awaitQueue(ctx, opCall, layout.Mailboxes); err != nil {
		return err
	}
	box, remote := m.state.Ring+m.boxOffset(), m.state.PeerRing+m.boxOffset()
	layout.At[layout.Mailbox](box).Fingerprint = *mine
	if m.mapped() {
		layout.Counter(box + layout.FingerprintBytes).Store(m.state.Slot + layout.Mailboxes) // The fingerprint before its stamp.
		return nil
	}
	keys := &m.keys[0]
	m.post(&proxy.Descriptor{
		Local: box, LocalKey: keys.LocalControl,
		Remote: remote, RemoteKey: keys.RemoteControl, Bytes: layout.FingerprintBytes,
		Signal: remote + layout.FingerprintBytes, SignalKey: keys.RemoteControl, Add: layout.Mailboxes,
	})
	return nil
}

func (m *mail) verify(ctx context.Context, mine *layout.Fingerprint) error {
	if ctx == nil {
		// Not a mere refusal: the peer has been told of the call.
		return m.fail(opCall, errors.New("the context is nil"))
	}
	box := m.state.Counter + m.boxOffset()
	if err := m.await(ctx, opCall, box+layout.FingerprintBytes, m.state.Slot+1, layout.AwaitedCall); err != nil {
		return err
	}
	m.state.Slot++
	if theirs := &layout.At[layout.Mailbox](box).Fingerprint; *theirs != *mine {
		return m.fail(opCall, fault.Mismatch(m.set.wiring.Rank, m.peer, mine, theirs))
	}
	return nil
}
