package collectives

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/loan"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A hostExecutor runs calls on the caller's goroutine. Whatever runs side by side
// on a GPU takes turns here, and a step gets a turn only if it need not wait.
type hostExecutor struct {
	comm      *ibchan.Comm
	channels  private.Channels
	job       *job
	slotBytes int
	// agreement compares the collective under way with the peers' calls.
	agreement *endpoint.Agreement

	// meter times the call under way.
	meter ibchan.Meter

	// These are kept from call to call, so as to allocate nothing.
	slots channel.Step
	// replicas has the coroutines of those that the call uses.
	replicas [][]coroutine
	// toSlot and fromSlot say, by a step's ends, which of those slots is theirs.
	toSlot, fromSlot []int
	// parts has mapped peers' inputs and outputs, by rank.
	parts   [2][][]byte
	blocked []channel.Condition
	sources [][]byte
	offsets []int
	scratch []byte
	flows   []hostFlow
	labels  labels
	// outputStores is how the call under way writes its outputs, which all compete for one cache.
	outputStores reduce.Stores
	// next is the input that will be sent next, until a copy has fetched it into the cache.
	next []byte
	// batch has the ends that lend buffers to NICs.
	batch     endpoint.Batch
	lookahead lookahead
	peerLoans endpoint.PeerLoans
}

// hotChannels returns how many channels a collective on host memory uses.
func (j *job) hotChannels() int {
	if !j.allMapped {
		return j.geometry.Channels
	}
	return min(max(quick.Div(hotRingBytes, j.geometry.ChannelBytes), 1), j.geometry.Channels)
}

// A hostProgram is a program bound to a communicator's channels.
type hostProgram struct {
	// coroutines is by replica, and then by group.
	coroutines [][]coroutine
	readers
	uses
	// borrowed says that the NIC of some end can borrow buffers.
	borrowed bool
}

// A coroutine runs one group of one replica, a step at each turn.
type coroutine struct {
	steps []step
	// ends is by step. The last steps are closing ones, and cycle counts the others.
	ends  []ends
	cycle int

	// The next step is number at of this iteration. Coroutines that wait for this one
	// compare with done, which counts the steps of all iterations.
	iteration, at, done int
}

// ends are the channel ends of a step, in the order of its to and from.
type ends struct {
	to   []*channel.Sender
	from []*channel.Receiver
}

func (e *hostExecutor) bind(p *Program) error {
	p.host = &hostProgram{coroutines: make([][]coroutine, e.comm.Geometry().Channels/p.channels), readers: readersOf(p, e.comm.Size()), uses: usesOf(p)}
	for replica := range p.host.coroutines {
		for _, steps := range p.groups {
			s := coroutine{steps: steps, ends: make([]ends, len(steps))}
			for i := range steps {
				if err := s.ends[i].open(e.channels, &steps[i], replica*p.channels); err != nil {
					return err
				}
				p.host.borrowed = p.host.borrowed || s.ends[i].borrowed()
				if !steps[i].closing {
					s.cycle++
				}
			}
			p.host.coroutines[replica] = append(p.host.coroutines[replica], s)
		}
	}
	return nil
}

func (e *ends) open(channels private.Channels, s *step, firstChannel int) (err error) {
	e.to, e.from = make([]*channel.Sender, len(s.to)), make([]*channel.Receiver, len(s.from))
	for i := 0; i < len(s.to) && err == nil; i++ {
		e.to[i], err = channels.Sender(abi.VCCollective, s.to[i].peer, firstChannel+s.channel)
	}
	for i := 0; i < len(s.from) && err == nil; i++ {
		e.from[i], err = channels.Receiver(abi.VCCollective, s.from[i].peer, firstChannel+s.channel)
	}
	return err
}

// begin opens a collective. Unless it fails, end must follow.
func (e *hostExecutor) begin(ctx context.Context, call *channel.Call, peers endpoint.Peers) error {
	agreement, err := e.channels.AgreeWith(ctx, *call, peers)
	e.agreement = (*endpoint.Agreement)(agreement)
	return err
}

func (e *hostExecutor) end(ctx context.Context) error {
	e.batch.End()
	e.peerLoans.End()
	agreement := e.agreement
	e.agreement = nil
	return agreement.End(ctx)
}

func (e *hostExecutor) takeNext() (next []byte) {
	next, e.next = e.next, nil
	return next
}

// pollFingerprints verifies those that have come, and reports whether all have. A peer that has yet to call must not hold up
// what the others have sent. So the missing ones only join the blocked conditions, in front, where a timeout blames them.
func (e *hostExecutor) pollFingerprints(ctx context.Context) (all bool, err error) {
	missing := 0
	err = e.agreement.Poll(ctx, func(c endpoint.Condition) {
		e.blocked = slices.Insert(e.blocked, missing, channel.Condition(c))
		missing++
	})
	return missing == 0, err
}

func (e *hostExecutor) runPlan(ctx context.Context, c *call) (err error) {
	p := c.program
	description := c.describe(c.tiling.replicas * p.channels)
	e.meter = e.comm.Meter(&description, description.Channels)
	defer func() { e.meter.End(err) }()
	peers, tiles := p.peers, c.tiles()
	// A call that lends its buffers needs its peers' fingerprints at once, so they must not wait for data.
	peers.Followed = tiles > 0 && c.tiling.tile < loan.MinBytes && c.startsOnChannelZero()
	if err := e.begin(ctx, &description, peers); err != nil {
		return err
	}
	defer func() {
		clear(e.sources[:cap(e.sources)]) // They would keep the caller's buffers alive, as would next.
		e.next = nil
		err = cmp.Or(err, e.end(ctx))
	}()
	if c.uneven {
		e.offsets = c.offsets(e.offsets[:0])
		c.tiling.offsets = e.offsets
	}
	if n := c.tiling.replicas * p.scratchDepth() * p.scratchChunks * c.tiling.stride; n > len(e.scratch) {
		e.scratch = make([]byte, n)
	}
	e.outputStores = e.channels.OutputStores(c.dst.Len())
	r := hostRun{hostExecutor: e, call: c, tiles: tiles}
	r.lending, r.singleCopy = r.lends(), r.usesSingleCopy()
	if r.lending {
		e.lookahead.shrink()
	}
	return r.run(ctx)
}

// startsOnChannelZero reports whether the first tile is sure to go through channel 0 to each rank that the call sends to.
func (c *call) startsOnChannelZero() bool {
	p := c.program
	return p.channels == 1 && !p.registered && !p.rotates() && !c.uneven
}

// A hostRun is one call of a plan.
type hostRun struct {
	*hostExecutor
	*call
	tiles int
	// No buffer is lent for a peer's data until the call has been verified.
	lending, verified bool
	// singleCopy says that the root may lend its buffer to mapped peers.
	singleCopy bool
}

func (r *hostRun) run(ctx context.Context) error {
	all, first := r.program.host.coroutines, 0
	if r.program.rotates() {
		first = int(r.agreement.Sequence()%uint32(len(all))) * r.tiling.replicas
	}
	r.replicas = r.replicas[:0]
	for i := range r.tiling.replicas {
		r.replicas = append(r.replicas, all[quick.Mod(first+i, len(all))])
	}
	replicas := r.replicas
	for _, coroutines := range replicas {
		for g := range coroutines {
			coroutines[g].iteration, coroutines[g].at, coroutines[g].done = 0, 0, 0
		}
	}
	// Peers' buffers may be touched only once they have made the call.
	if r.program.registered {
		if err := r.agreement.Verify(ctx); err != nil {
			return err
		}
		if err := r.findParts(); err != nil {
			return err
		}
	}
	for r.tiles > 0 {
		r.blocked = r.blocked[:0]
		moved, limited, horizon := false, false, math.MaxInt
		if r.lending {
			horizon = r.lookahead.horizon(replicas, r.tiling.tile)
		}
		// A step of each replica before the next keeps that many tiles in flight.
		for g := range r.program.groups {
			for replica, coroutines := range replicas {
				if s := &coroutines[g]; s.position(replica, len(replicas)) >= horizon {
					limited = limited || s.at < len(s.steps)
					continue
				}
				took, err := r.turn(ctx, coroutines, g, replica)
				if err != nil {
					return err
				}
				moved = moved || took
			}
			if r.lending {
				r.batch.Start()
			}
		}
		if moved {
			continue
		}
		// Coroutines never wait for each other in a circle, so if none waits for a peer, all have ended.
		if len(r.blocked) == 0 {
			break
		}
		if err := r.awaitPeers(ctx, limited); err != nil {
			return err
		}
	}
	return nil
}

// awaitPeers waits until a blocked coroutine may go on. limited says that others are waiting for the lookahead.
func (r *hostRun) awaitPeers(ctx context.Context, limited bool) error {
	if !r.verified {
		var err error
		r.verified, err = r.pollFingerprints(ctx)
		// A call that lends goes round once more, to lend its targets before it waits for their data.
		if err != nil || r.verified && r.lending {
			return err
		}
	}
	if !limited {
		return r.awaitBlocked(ctx)
	}
	start := time.Now()
	err := channel.AwaitAny(ctx, r.blocked)
	r.lookahead.waited(time.Since(start))
	return err
}

func (r *hostRun) findParts() error {
	for place, b := range [...]*ibchan.Buffer{plan.Input: &r.src, plan.Output: &r.dst} {
		w, offset := b.Window()
		if !r.program.shared[place] || r.tiles == 0 {
			continue
		}
		r.parts[place] = slices.Grow(r.parts[place][:0], r.comm.Size())[:r.comm.Size()]
		for _, peer := range r.program.mappedPeers {
			part := w.Mapped(peer)
			if part == nil {
				r.comm.Abort(fmt.Errorf("the part of rank %d in a buffer's window has been closed", peer))
				return r.comm.Err()
			}
			r.parts[place][peer] = part[offset:]
		}
	}
	return nil
}

// turn takes a coroutine's next step, if it has one that need not wait.
func (r *hostRun) turn(ctx context.Context, coroutines []coroutine, group, replica int) (took bool, err error) {
	s, rounds := &coroutines[group], r.tiling.rounds(r.tiles, replica)
	if s.at == len(s.steps) || !r.hasScratch(coroutines, s) {
		return false, nil
	}
	step := &s.steps[s.at]
	if round := s.iteration - step.lag; step.closing || round >= 0 && round < rounds {
		t := tile{hostRun: r, step: step, ends: &s.ends[s.at], replica: replica, round: round}
		t.offset = (round*r.tiling.replicas + replica) * r.tiling.tile
		if !s.mayTake(step, coroutines) {
			return false, nil
		}
		if !t.ready() {
			if r.lending && r.verified {
				t.lendTargets()
			}
			return false, nil
		}
		if err := t.run(ctx); err != nil {
			return false, err
		}
	}
	s.done++
	s.at++
	if s.at == s.cycle && s.iteration+1 < rounds+r.program.lag {
		s.iteration, s.at = s.iteration+1, 0
	}
	return true, nil
}

// hasScratch reports whether all groups have finished the round that last used
// the scratch that s needs for its next round.
func (r *hostRun) hasScratch(coroutines []coroutine, s *coroutine) bool {
	return r.program.scratchChunks == 0 || s.at != 0 || !slices.ContainsFunc(coroutines, func(other coroutine) bool {
		return other.done < (s.iteration-scratchCopies+1)*other.cycle
	})
}

// mayTake reports whether the steps that step comes after are done with its tile.
func (s *coroutine) mayTake(step *step, coroutines []coroutine) bool {
	for _, ref := range step.after {
		if !coroutines[ref.Group].hasDone(ref.Step, s.iteration-step.lag) {
			return false
		}
	}
	return true
}

// hasDone reports whether one of the coroutine's steps is done with a round's tile.
func (s *coroutine) hasDone(step, round int) bool {
	return s.done > (round+s.steps[step].lag)*s.cycle+step
}
