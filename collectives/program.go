package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/endpoint"
)

// A Program is a plan that [Group.Load] has made ready for one communicator. It
// holds no buffer and has nothing to close. Only that group and its copies may run it, as
// often as they like, and one call at a time.
type Program struct {
	owner *engine

	name       string
	collective plan.Collective
	shape      plan.Shape
	root       int
	inPlace    bool
	// digest tells a user's plans apart.
	digest digest

	groups      [][]step
	peers       endpoint.Peers
	mappedPeers []int
	// mapsAll says that this rank has no other peers.
	mapsAll bool

	needs
	// One of host and gpu is set.
	host *hostProgram
	gpu  *gpuProgram
}

// newProgram returns a rank's program without its steps.
func newProgram(p *plan.Plan, rank int, n needs) *Program {
	return &Program{name: p.Name, collective: p.Collective, shape: p.Shape(rank), root: p.Root, inPlace: p.InPlace, needs: n}
}

// shift is the chunk of the input at which the output starts in a call in place.
func (p *Program) shift() int { return p.shape.Shift * p.chunks }

// rotates reports whether successive calls start at successive channels. A rank that only sends can then run ahead by
// all its slots, and not only by those of the first channel.
func (p *Program) rotates() bool { return p.collective.HasRoot() && !p.owner.allMapped }

func (p *Program) maps(peer int) bool {
	_, mapped := slices.BinarySearch(p.mappedPeers, peer)
	return mapped
}

// needs are the properties of a plan that size its tiles and bind its buffers. They
// are the same on all ranks.
type needs struct {
	chunks, channels int
	// parts is the most chunks in one slot, and scratchChunks the most scratch.
	parts, scratchChunks int
	lag                  int
	// width is how many times as large as a tile a partial result may be. Zero means 1.
	width int
	// bounded says that a tile must fit a slot.
	bounded bool
	reduces bool
	// registered says that both buffers must be in windows, and shared, by Input and
	// Output, that peers reach into one and so must have it at the same offset.
	registered bool
	shared     [plan.Output + 1]bool
	// whole says that the plan is right only if all chunks are of one size.
	whole bool
	// uneven says that it serves calls with uneven shards.
	uneven bool
}

// scratchCopies is how many tiles may have scratch in use at once, beyond those
// that lag. A group starts a round only once all groups have ended the round that many before it.
const scratchCopies = 2

// A step is a step of a plan, in terms of what this rank's paths can do.
type step struct {
	channel, lag int
	to           []toPeer
	from         []fromPeer
	moves        []move
	gets         []get
	after        []plan.Ref
	// closing steps end a group. They run only once, after its last round.
	closing bool
}

// whole is the extent of something that no chunk of a buffer measures.
const whole = -1

// A toPeer is a step's use of a sender.
type toPeer struct {
	peer int
	use  use
	// parts counts the chunks in a slot, and wide is that of the last one's operand.
	parts        int
	wide, signal bool
	// A NIC posts, puts or gets source. target is the chunk that it writes, of the peer's output or, for a get, of this rank's.
	source operand
	target int
	// extent is as for a move.
	extent int
}

type use uint8

const (
	useNothing use = iota // The step may still signal.
	useSlot
	usePost
	usePut
	useFlush
	// Only a GPU's instructions have these two.
	useGet
	useExposeGets
)

// A fromPeer is a step's use of a receiver, for a slot or for a signal.
type fromPeer struct {
	peer int
	// These are as in a toPeer.
	parts, extent int
	wide, signal  bool
}

// A move is work for the rank's own processor. All its operands are mapped.
type move struct {
	action           plan.Action // never Post
	sources, targets []operand
	// weights is by source, for a move that makes or reads a partial result. Partial
	// results of a floating-point average are means, of as many inputs as their weight,
	// unless they are wide.
	weights []int
	// multicast says that the targets are one chunk of every rank's output.
	multicast bool
	// extent is the chunk whose length the move has, or whole.
	extent int
}

// A get is a copy from a peer's buffer to a chunk of the output that the NIC makes.
type get struct {
	// source has the position of its peer in the step's to.
	source         operand
	target, extent int
	// needsFlush says that a kernel sees the bytes only after the host has flushed them.
	needsFlush bool
}

// An operand is one of a plan's operands, but never AllOutputs. For a slot, end is the position of
// its peer in the step's to or from, and Chunk its part of the slot.
type operand struct {
	plan.Operand
	end int
	// wide says that it holds a partial result of a Wide plan, whose size goes by the call's width.
	wide bool
	// fansOut says that a slot stands for one of the fanout ring of Rank, which may be this one.
	fansOut bool
}
