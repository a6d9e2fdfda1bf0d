package ib

import "strconv"

// Direction is the way that a channel's data flows, seen from one of its ends.
type Direction uint8

// The directions.
const (
	Send Direction = iota
	Recv
)

func (d Direction) String() string {
	switch d {
	case Send:
		return "send"
	case Recv:
		return "recv"
	}
	return "direction " + strconv.Itoa(int(d))
}

// A Route names one of the queue pairs that lead to a peer. It is connected to
// the peer's queue pair of the same route.
type Route struct {
	Channel   int
	Direction Direction
	// NIC is a position among the rank's NICs.
	NIC int
	// Index tells apart the queue pairs that agree in all else.
	Index int
}

// A Routing gives each (channel, direction) queue pairs of its own, called its
// lanes. Both fields are at least 1, and the same at both ends.
type Routing struct {
	NICs             int
	QPsPerConnection int //nolint:revive // QPs is a plural, not queries per second.
}

// Lanes is how many queue pairs a channel sends its data on.
func (r Routing) Lanes() int { return max(r.NICs, 0) * max(r.QPsPerConnection, 0) }

// Routes lists the queue pairs of a channel and direction, by lane. Successive
// lanes take the NICs in turn. [Recv] carries only credits, so it has only lane 0.
func (r Routing) Routes(channel int, d Direction) []Route {
	lanes := r.Lanes()
	if d == Recv {
		lanes = min(lanes, 1)
	}
	routes := make([]Route, lanes)
	for lane := range routes {
		routes[lane] = Route{Channel: channel, Direction: d, NIC: lane % r.NICs, Index: lane / r.NICs}
	}
	return routes
}
