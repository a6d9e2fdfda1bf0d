package mixed

import (
	"cmp"
	"slices"

	"github.com/ibchan/ibchan/collectives/internal/custom"
)

// maxEnds is the most channel ends that a step has. A kernel has a lane for each.
//
//abigen:export
const maxEnds = 32

// A step takes one slot on each of its ends, and works on one tile. Goroutines and kernels run the same steps.
//
// It adds up the slots that it receives and what it reads, and writes the sum to the slots that it sends, and
// perhaps to dst. A step that is separate does that for each end by itself.
//
//abigen:export
type step struct {
	// In turn t, the step works on the channel's tile t - lag.
	lag  uint32
	does action
	// The first receives of the ends receive, and the others send. What the step reads is added after the first before.
	ends, receives, before uint32
	// peers has each end's rank. shards has the shard of each sum.
	peers, shards [maxEnds]uint32
}

// An action is a set of the things that a step does.
type action uint32

const (
	actionSeparate action = 1 << iota
	actionReadSrc
	actionReadDst
	actionWriteDst
	// A call leaves out those of the rest that are not for it: see [call.skips].
	actionDivide
	actionRoundInput
	actionRoundPartial
	actionRoundResult
	actionReceiveFloat32
	actionSendFloat32
)

// A schedule is a rank's steps. An allreduce runs all tiles through reduce, and then through gather.
type schedule struct{ reduce, gather []step }

// A round pairs each host with the one that is distance before it, and handles some of the shards of that one's
// ranks. No rank relays two of those. So a round takes one slot at most from any rank to any other.
type round struct {
	distance int
	// turn counts the rounds of the same distance, which a rank needs that relays several shards of one host.
	turn int
}

// A scheduler writes a rank's schedule.
//
// Each round of each tile has three phases, and a message goes from one phase to the next. Phase p of a channel's
// r'th round runs at time r + p*delay, and ranks run their steps in the order of those times. A message is thus
// received delay after it was sent, and as that is less than the depth of a ring, no step waits for a later one.
// Meanwhile the channel works on other rounds, so the network and the links inside hosts are busy together.
type scheduler struct {
	*custom.Layout
	rank, host int
	rounds     []round
	delay      int
}

// newSchedule takes each rank's host and rail, and the depth of the rings.
func newSchedule(rank int, hostOf, rails []int, depth int) schedule {
	s := scheduler{Layout: custom.NewLayout(splitLargeHosts(hostOf), rails), rank: rank, delay: depth / 2}
	s.host = s.HostOf[rank]
	relayed := make([]int, len(hostOf))
	for distance := range s.Hosts {
		clear(relayed)
		for owner, host := range s.HostOf {
			relayed[s.Relay(s.after(host, distance), owner)]++
		}
		for turn := range slices.Max(relayed) {
			s.rounds = append(s.rounds, round{distance, turn})
		}
	}
	return schedule{s.order(s.scatter, s.addInputs, s.addPartial), s.order(s.sendResult, s.forward, s.collect)}
}

// splitLargeHosts returns each rank's host, where one with more ranks than a step can add counts as several.
func splitLargeHosts(ids []int) (hostOf []int) {
	var sizes []int
	open := make(map[int]int)
	for _, id := range ids {
		if host, ok := open[id]; !ok || sizes[host] == maxEnds {
			open[id], sizes = len(sizes), append(sizes, 0)
		}
		sizes[open[id]]++
		hostOf = append(hostOf, open[id])
	}
	return hostOf
}

func (s *scheduler) after(host, distance int) int {
	return (host + len(s.Hosts) + distance) % len(s.Hosts)
}

// shardOf returns the shard that a rank relays in a round, if there is one. A shard has its owner's number.
func (s *scheduler) shardOf(relay int, r round) (shard int, ok bool) {
	host, turn := s.HostOf[relay], 0
	for _, owner := range s.Hosts[s.after(host, -r.distance)] {
		if s.Relay(host, owner) != relay {
			continue
		}
		if turn == r.turn {
			return owner, true
		}
		turn++
	}
	return 0, false
}

// ownRelay returns the rank of another host that relays this rank's shard in a round, if there is one.
func (s *scheduler) ownRelay(r round) (relay int, ok bool) {
	relay = s.Relay(s.after(s.host, r.distance), s.rank)
	shard, ok := s.shardOf(relay, r)
	return relay, ok && shard == s.rank && r.distance != 0
}

// A phase returns this rank's step in a round, or nil.
type phase func(round) *step

// order returns the steps of all rounds, in the order of their times.
func (s *scheduler) order(phases ...phase) (steps []step) {
	byTime := make([][]step, len(s.rounds))
	for p, stepIn := range phases {
		for i, r := range s.rounds {
			if st := stepIn(r); st != nil {
				time := i + p*s.delay
				st.lag = uint32(time / len(s.rounds))
				byTime[time%len(s.rounds)] = append(byTime[time%len(s.rounds)], *st)
			}
		}
	}
	return slices.Concat(byTime...)
}

func (st *step) send(peer, shard int) {
	st.peers[st.ends], st.shards[st.ends] = uint32(peer), uint32(shard)
	st.ends++
}

// receive comes before any send.
func (st *step) receive(peer, shard int) {
	st.send(peer, shard)
	st.receives++
}

// withRelays gives a separate step an end for each other rank of the host that relays a shard.
func (s *scheduler) withRelays(r round, does action, add func(st *step, peer, shard int)) *step {
	st, locals := &step{does: does | actionSeparate}, s.Hosts[s.host]
	// Each rank starts at another peer, so that the links are evenly loaded.
	position := slices.Index(locals, s.rank)
	for _, peer := range slices.Concat(locals[position+1:], locals[:position]) {
		if shard, ok := s.shardOf(peer, r); ok {
			add(st, peer, shard)
		}
	}
	if st.ends == 0 {
		return nil
	}
	return st
}

// scatter sends this rank's inputs to their relays.
func (s *scheduler) scatter(r round) *step {
	return s.withRelays(r, actionReadSrc|actionRoundInput, (*step).send)
}

// addInputs makes the host's sum of a shard. An owner keeps it in dst, and so needs no scratch memory.
func (s *scheduler) addInputs(r round) *step {
	shard, ok := s.shardOf(s.rank, r)
	if !ok {
		return nil
	}
	st := &step{does: actionReadSrc, shards: [maxEnds]uint32{uint32(shard)}}
	for _, peer := range s.Hosts[s.host] {
		if peer == s.rank {
			st.before = st.receives
		} else {
			st.receive(peer, shard)
		}
	}
	if shard == s.rank {
		st.does |= s.keeps(r)
	} else {
		st.does |= actionRoundPartial | actionSendFloat32
		st.send(shard, shard)
	}
	return st
}

// addPartial adds another host's sum to this rank's shard.
func (s *scheduler) addPartial(r round) *step {
	relay, ok := s.ownRelay(r)
	if !ok {
		return nil
	}
	st := &step{does: actionReadDst | actionReceiveFloat32 | s.keeps(r)}
	st.receive(relay, s.rank)
	return st
}

// keeps returns what an owner does with its sum in a round.
func (s *scheduler) keeps(r round) action {
	if r.distance == len(s.Hosts)-1 {
		return actionWriteDst | actionDivide | actionRoundResult
	}
	return actionWriteDst
}

// sendResult sends this rank's shard to another host.
func (s *scheduler) sendResult(r round) *step {
	relay, ok := s.ownRelay(r)
	if !ok {
		return nil
	}
	st := &step{does: actionReadDst | actionSendFloat32}
	st.send(relay, s.rank)
	return st
}

// forward hands a shard of the result to the host's other ranks.
func (s *scheduler) forward(r round) *step {
	shard, ok := s.shardOf(s.rank, r)
	if !ok {
		return nil
	}
	st := &step{does: actionReadDst | actionSendFloat32}
	if shard != s.rank {
		st.does = actionReceiveFloat32 | actionWriteDst | actionSendFloat32
		st.receive(shard, shard)
	}
	for _, peer := range s.Hosts[s.host] {
		if peer != s.rank {
			st.send(peer, shard)
		}
	}
	if st.ends == 0 {
		return nil
	}
	return st
}

// collect receives the shards that the host's other ranks have forwarded.
func (s *scheduler) collect(r round) *step {
	return s.withRelays(r, actionReceiveFloat32|actionWriteDst, (*step).receive)
}

// peers lists the ranks that the steps exchange with, in rising order.
func (s schedule) peers() (peers []int) {
	for _, st := range slices.Concat(s.reduce, s.gather) {
		for _, peer := range st.peers[:st.ends] {
			peers = append(peers, int(peer))
		}
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}

// mostLag returns how many turns the steps go on after the first step has had the last tile.
func mostLag(steps []step) int {
	if len(steps) == 0 {
		return 0
	}
	return int(slices.MaxFunc(steps, func(a, b step) int { return cmp.Compare(a.lag, b.lag) }).lag)
}
