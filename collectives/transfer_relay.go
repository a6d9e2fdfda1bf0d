package collectives

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/collectives/plan"
)

// In the two-level AllToAllV, a message for another host goes to a relay on its own host, then to a
// relay on its target's, and then to the target. A relay does not know other ranks' counts, so each
// message opens with a header that holds its length. The relay forwards that many bytes, and the
// target checks them against its own count.
//
// A connection carries a stream of headers and bytes, each padded to headerBytes. From the first
// relay on, the messages of a host's ranks for one target share slots.
//
// A rank has three flows, which go side by side. Each takes its messages in order, and may wait for
// any of them. No ranks wait for each other in a circle:
//   - In round k, each host sends to the k'th host after it. The messages inside a host come last.
//   - In a round, flowDown reads one connection in that connection's order. It waits for nothing else
//     but the targets that it forwards to, which also only read. So it drains whatever relays send,
//     also if they hold back a slot that is not full.
//   - flowUp and flowAcross of a host's ranks all follow one order, so the first message that is left
//     is the next of both its source and its relay.
//
//abigen:export
const (
	// flowUp sends to ranks of this host.
	flowUp = iota
	// flowAcross reads from ranks of this host, and sends to other hosts.
	flowAcross
	// flowDown reads from other hosts, and sends to the ranks that this one is the relay for.
	flowDown
	relayFlows

	headerBytes = 16
)

// A relayedMessage is one rank's part in a message.
//
//abigen:export
type relayedMessage struct {
	source, target uint32
	// It comes from one rank and goes to another. from is this rank if that is the source, and to if it is the target.
	from, to uint32
	// These say that the flow's next message goes on in the same slot, as it comes and as it goes.
	inShared, outShared bool
}

// A relaySchedule is a rank's part in the two-level AllToAllV.
type relaySchedule struct {
	flows [relayFlows][]relayedMessage
	// peers are the ranks that the flows exchange with, starting with the nearPeers of this host.
	peers     []int
	nearPeers int
	// offsets has where the call's parts start, and the last ends: first in src, and then in dst.
	offsets []int
	// gpu is the part of a launch that is the same for every call.
	gpu *relayArgs
}

// forwarded is the traffic of the two-level AllToAllV. Ranks must choose alike and know only their own
// counts, so it is not taken to save any message. Auto then picks it only for its links.
func (m *model) forwarded(shard int) traffic {
	t := m.combined(shard)
	t.messages = m.direct(shard).messages
	return t
}

// relay runs an AllToAllV whose arguments are good in two levels.
func (g *Group) relay(ctx context.Context, description *channel.Call, c *call, recvCounts, sendCounts []int) error {
	if g.relays == nil {
		if err := g.loadRelays(ctx, description.Collective); err != nil {
			return err
		}
	}
	s := g.relays
	s.offsets = s.offsets[:0]
	for _, c.counts = range [...][]int{sendCounts, recvCounts} {
		s.offsets = c.offsets(s.offsets)
	}
	return g.began(ctx, description.Collective, func() error {
		if g.host != nil {
			return g.host.relay(ctx, description, s, c.dst.Bytes(), c.src.Bytes())
		}
		return g.gpu.runRelay(description, s, c.dst.Ptr(), c.src.Ptr(), g.launch)
	})
}

func (g *Group) loadRelays(ctx context.Context, op string) error {
	s, err := g.scheduleRelays(g.comm.Rank())
	if err != nil {
		return g.invalid(op, err)
	}
	if err := g.comm.Prepare(ctx, s.peers...); err != nil {
		return err
	}
	if g.gpu != nil {
		if s.gpu, err = g.gpu.uploadRelays(s); err != nil {
			return custom.Error(g.comm, op, err)
		}
	}
	g.relays = s
	return nil
}

func (j *job) scheduleRelays(rank int) (*relaySchedule, error) {
	relay, err := plan.Relays(j.forPlans(0))
	if err != nil {
		return nil, err
	}
	hosts := make([][]int, j.hosts)
	for r, host := range j.hostOf {
		hosts[host] = append(hosts[host], r)
	}
	w, host := relayWriter{job: j, rank: rank, relay: relay}, j.hostOf[rank]
	local := hosts[host]
	for round := 1; round < j.hosts; round++ {
		w.between(local, hosts[(host+round)%j.hosts])
		w.between(hosts[(host+j.hosts-round)%j.hosts], local)
	}
	// The rank's copy to itself comes last, so that no peer waits for it.
	for step := 1; step <= len(local); step++ {
		for i, source := range local {
			w.add(false, source, local[(i+step)%len(local)])
		}
	}
	near := slices.DeleteFunc(slices.Clone(local), func(peer int) bool { return peer == rank })
	far := slices.DeleteFunc(union(w.peers), func(peer int) bool { return j.hostOf[peer] == host })
	w.peers, w.nearPeers = slices.Concat(near, far), len(near)
	return &w.relaySchedule, nil
}

// A relayWriter is given messages in the order that all ranks follow, and keeps those that pass through its rank.
type relayWriter struct {
	*job
	relaySchedule
	rank  int
	relay func(near, target int) int
}

// between adds the messages from the ranks of one host to those of another. Each relay takes its targets in
// turn. For each it starts with its own message, so at every step all relays read from different ranks.
func (w *relayWriter) between(sources, targets []int) {
	var turns [][]int
	served := make(map[int]int)
	for _, target := range targets {
		relay := w.relay(sources[0], target)
		if served[relay] == len(turns) {
			turns = append(turns, nil)
		}
		turns[served[relay]] = append(turns[served[relay]], target)
		served[relay]++
	}
	for _, turn := range turns {
		for step := range sources {
			for _, target := range turn {
				relay := w.relay(sources[0], target)
				source := sources[(slices.Index(sources, relay)+len(sources)-step)%len(sources)]
				w.add(step+1 < len(sources), source, relay, w.relay(target, target), target)
			}
		}
	}
}

// add takes a message's path. shares says that another follows it from path[1] on.
func (w *relayWriter) add(shares bool, path ...int) {
	first := slices.Index(path, w.rank)
	if first < 0 {
		return
	}
	from, to, next := path[max(first-1, 0)], w.rank, first
	for next < len(path) && to == w.rank {
		to = path[next]
		next++
	}
	flow := flowAcross
	switch host := w.hostOf[w.rank]; {
	case w.hostOf[from] != host:
		flow = flowDown
	case from != w.rank || w.hostOf[to] != host:
	case to != w.rank && w.relay(to, to) == w.rank:
		flow = flowDown // One flow owns a connection.
	default:
		flow = flowUp
	}
	w.peers = append(w.peers, from, to)
	w.flows[flow] = append(w.flows[flow], relayedMessage{
		source: uint32(path[0]), target: uint32(path[len(path)-1]), from: uint32(from), to: uint32(to),
		inShared: shares && first > 1, outShared: shares && to != w.rank && to != path[1],
	})
}
