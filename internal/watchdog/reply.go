package watchdog

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
)

const (
	// askEvery is the least time between a peer's reply and the next query.
	askEvery = 50 * time.Millisecond
	// replyLife is how long a reply is taken to say what a peer is doing.
	replyLife = time.Second
)

// A reply is a rank's answer to a peer.
type reply struct {
	// Calls ends with the latest. It reaches back to any call whose fingerprint a peer has yet to read.
	Calls [abi.FingerprintBuffers + 16]abi.LogEntry
	// Delivered says that all that the rank had sent that peer by then has arrived.
	Delivered bool
	Step      [16]byte
}

func (r *reply) latest() *abi.Fingerprint { return &r.Calls[len(r.Calls)-1].Call }

// hasBegun reports whether the rank had got as far as a call.
func (r *reply) hasBegun(sequence uint32) bool {
	return r.latest().Sequence != 0 && int32(r.latest().Sequence-sequence) >= 0
}

// A datedReply is one that has arrived.
type datedReply struct {
	reply
	at time.Time
}

var noReply = new(datedReply)

// Reply answers a peer's query. The rank's links must not have been freed.
func (w *Watchdog) Reply(peer int) []byte {
	r := reply{Delivered: true}
	if step := w.Step.Load(); step != nil {
		copy(r.Step[:], *step)
	}
	latest, _ := w.self.Log.Marks()
	for i := range r.Calls {
		r.Calls[i] = w.self.Log.Find(latest - uint32(len(r.Calls)-1-i))
	}
	if link := w.self.Links[peer].Load(); link != nil {
		r.Delivered = !slices.ContainsFunc(link.Queues, func(q endpoint.Queue) bool { return !q.Idle() })
	}
	body, _ := binary.Append(nil, binary.BigEndian, &r) // Its size is fixed.
	return body
}

// OnReply takes a peer's reply, and fails the communicator if that shows a mismatch. It does not block.
func (w *Watchdog) OnReply(peer int, body []byte) {
	r := &datedReply{at: time.Now()}
	if _, err := binary.Decode(body, binary.BigEndian, &r.reply); err != nil {
		return // The peer is closing.
	}
	w.replies[peer].Store(r)
	if w.differ(peer) != nil {
		// A failure waits for the control links, on one of whose goroutines this runs.
		go func() { _ = w.compare(peer) }()
	}
}

// last returns a peer's last reply, however old.
func (w *Watchdog) last(peer int) *datedReply {
	if r := w.replies[peer].Load(); r != nil {
		return r
	}
	return noReply
}

// Ask implements [endpoint.Watchdog].
func (w *Watchdog) Ask(peer int) {
	if time.Since(w.last(peer).at) > askEvery {
		w.mesh().Query(peer)
	}
}

// recent asks a peer again, and returns its last reply unless that is old. It does not wait.
func (w *Watchdog) recent(peer int) *datedReply {
	w.Ask(peer)
	if r := w.last(peer); time.Since(r.at) < replyLife {
		return r
	}
	return noReply
}

// Delivered reports whether a peer has replied since a time, and knew then that all its requests to this rank had
// arrived. It also returns when the peer last replied. It asks again, and does not wait.
func (w *Watchdog) Delivered(peer int, since time.Time) (delivered bool, at time.Time) {
	r := w.last(peer)
	if r.Delivered && r.at.After(since) {
		w.Ask(peer)
		return true, r.at
	}
	w.mesh().Query(peer)
	return false, r.at
}
