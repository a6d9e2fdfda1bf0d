// Package dag orders directed graphs, finds their cycles and follows their paths.
package dag

import "slices"

// An Edge joins two nodes, which are numbered from zero. Its label is the caller's.
type Edge struct {
	From, To int32
	Label    uint8
}

// A Graph has its edges in the order of the nodes that they leave.
type Graph struct {
	edges []Edge
	first []int32 // by node, and one more
}

// New sorts a copy of edges, in linear time.
func New(nodes int, edges []Edge) *Graph {
	g := &Graph{edges: make([]Edge, len(edges)), first: make([]int32, nodes+1)}
	for _, e := range edges {
		g.first[e.From]++
	}
	for v := range nodes {
		g.first[v+1] += g.first[v]
	}
	for _, e := range slices.Backward(edges) {
		g.first[e.From]--
		g.edges[g.first[e.From]] = e
	}
	return g
}

// leaving returns the edges that leave the nodes from begin up to end.
func (g *Graph) leaving(begin, end int32) []Edge { return g.edges[g.first[begin]:g.first[end]] }

// Sort returns the nodes in an order in which all edges point forward, or else the
// edges of a cycle, each of which starts where the one before ends.
func (g *Graph) Sort() (order []int32, cycle []Edge) {
	pending := make([]int32, len(g.first)-1)
	for _, e := range g.edges {
		pending[e.To]++
	}
	order = make([]int32, 0, len(pending))
	for v, n := range pending {
		if n == 0 {
			order = append(order, int32(v))
		}
	}
	for i := 0; i < len(order); i++ {
		for _, e := range g.leaving(order[i], order[i]+1) {
			if pending[e.To]--; pending[e.To] == 0 {
				order = append(order, e.To)
			}
		}
	}
	if len(order) == len(pending) {
		return order, nil
	}
	return nil, g.shortestCycle(g.onCycle(pending))
}

// onCycle returns a node of a cycle. Each node that is still pending has an edge
// from another, so a walk backward that is as long as the graph ends in one.
func (g *Graph) onCycle(pending []int32) (v int32) {
	before := make([]int32, len(pending))
	for _, e := range slices.Backward(g.edges) {
		if pending[e.From] > 0 {
			before[e.To], v = e.From, e.From
		}
	}
	for range pending {
		v = before[v]
	}
	return v
}

func (g *Graph) shortestCycle(start int32) (cycle []Edge) {
	via := make([]*Edge, len(g.first)-1)
	for queue := []int32{start}; via[start] == nil; queue = queue[1:] {
		edges := g.leaving(queue[0], queue[0]+1)
		for i, e := range edges {
			if via[e.To] == nil {
				via[e.To], queue = &edges[i], append(queue, e.To)
			}
		}
	}
	for v := start; len(cycle) == 0 || v != start; v = via[v].From {
		cycle = append(cycle, *via[v])
	}
	slices.Reverse(cycle)
	return cycle
}
