package moe

import (
	"context"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/internal/reduce"
)

// A hostExecutor runs calls on the caller's goroutine.
type hostExecutor struct {
	*engine
	// These have the parts of the windows that this rank can read, by rank.
	nearParts, farParts [][]byte
	bank                uint32

	// These describe the latest dispatch, by source. rows has the row of the output for each choice of a local expert.
	routes   [][]choice
	rows     [][]int32
	capacity int

	// These are kept so that a call allocates nothing.
	next                 []int
	orders               []int32
	accumulator, widened []float32
}

func newHostExecutor(ctx context.Context, e *engine) (*hostExecutor, error) {
	if err := e.openWindows(ctx, site{}, 0); err != nil {
		return nil, err
	}
	x := &hostExecutor{engine: e, next: make([]int, e.localExperts), orders: make([]int32, e.topK)}
	x.accumulator, x.widened = make([]float32, e.resultBytes/2), make([]float32, e.resultBytes/2)
	for rank := range e.comm.Size() {
		choices := e.maxTokens * e.topK
		x.nearParts, x.farParts = append(x.nearParts, e.near.Mapped(rank)), append(x.farParts, e.far.Mapped(rank))
		x.routes, x.rows = append(x.routes, make([]choice, 0, choices)), append(x.rows, make([]int32, choices))
	}
	x.nearParts[e.comm.Rank()], x.farParts[e.comm.Rank()] = e.near.Bytes(), e.far.Bytes()
	return x, nil
}

func (x *hostExecutor) slot(bank uint32, p place) []byte {
	parts := x.farParts
	if p.slot < x.nearSlots {
		parts = x.nearParts
	}
	return parts[p.rank][x.offset(bank, p.slot):][:x.slotBytes]
}

func (x *hostExecutor) own(slot uint32) place { return place{uint32(x.comm.Rank()), slot} }

func (x *hostExecutor) row(slot []byte, token int, bytes uint32) []byte {
	return nth(slot[x.headBytes:], token, bytes)
}

// nth returns the i'th run of n elements.
func nth[T any](s []T, i int, n uint32) []T { return s[i*int(n):][:n] }

// choicesIn returns the choices of all tokens of a slot. A peer may have written their number, so it is bounded.
func (x *hostExecutor) choicesIn(slot []byte) []choice {
	return reduce.View[choice](slot[choicesOffset:])[:min(reduce.View[uint32](slot)[0], x.maxTokens)*x.topK]
}

func (x *hostExecutor) tokens(choices []choice) int { return len(choices) / int(x.topK) }

// rankOf returns the rank of a choice's expert, or -1.
func (x *hostExecutor) rankOf(c choice) int {
	if uint32(c.expert) >= x.experts {
		return -1
	}
	return int(uint32(c.expert) / x.localExperts)
}

// local returns the number of a choice's expert among this rank's, if it is one of them.
func (x *hostExecutor) local(c choice) (expert uint32, ok bool) {
	return uint32(c.expert) % x.localExperts, x.rankOf(c) == x.comm.Rank()
}

func (x *hostExecutor) stage() error {
	c, slot := &x.call, x.slot(x.bank^1, x.inputs[x.comm.Rank()])
	route := x.routeByExperts
	if c.kind == kindAllToAll {
		route = x.routeByCounts
	}
	tokens, err := route(reduce.View[choice](slot[choicesOffset:]))
	if err != nil {
		return err
	}
	reduce.View[uint32](slot)[0] = uint32(tokens)
	if x.scales == 0 {
		copy(slot[x.headBytes:], c.in.Values.Bytes()[:tokens*int(x.rowBytes)])
		return nil
	}
	for t := range tokens {
		x.quantize(x.row(slot, t, x.rowBytes), nth(c.in.Values.Bytes(), t, x.resultBytes))
	}
	return nil
}

func (x *hostExecutor) routeByExperts(choices []choice) (tokens int, err error) {
	weights := reduce.View[float32](x.call.in.Weights.Bytes())
	for i, expert := range reduce.View[int32](x.call.in.Experts.Bytes()) {
		if expert < -1 || expert >= int32(x.experts) {
			return 0, fmt.Errorf("token %d names expert %d, and there are %d", i/int(x.topK), expert, x.experts)
		}
		choices[i] = choice{expert, weights[i]}
	}
	return x.call.inRows, nil
}

func (x *hostExecutor) routeByCounts(choices []choice) (rows int, err error) {
	for rank, count := range reduce.View[int32](x.call.sendCounts.Bytes()) {
		if left := x.call.inRows - rows; count < 0 || int(count) > left {
			return 0, fmt.Errorf("the count for rank %d is %d, and src has %d rows left", rank, count, left)
		}
		for range count {
			choices[rows] = choice{expert: int32(rank)}
			rows++
		}
	}
	return rows, nil
}

func (x *hostExecutor) deliver() error {
	clear(x.next)
	for source, p := range x.inputs {
		x.routes[source] = append(x.routes[source][:0], x.choicesIn(x.slot(x.bank, p))...)
		for _, c := range x.routes[source] {
			if expert, ok := x.local(c); ok {
				x.next[expert]++
			}
		}
	}
	if err := x.checkCapacity(); err != nil {
		return err
	}
	x.capacity = x.call.outRows
	counts, first := reduce.View[int32](x.call.out.Counts.Bytes()), 0
	for expert, count := range x.next {
		counts[expert], x.next[expert] = int32(count), first
		if !x.packed {
			count = x.capacity / len(x.next)
		}
		first += count
	}
	for source := range x.inputs {
		rows := x.deliverFrom(source)
		if x.call.kind == kindAllToAll {
			counts[source] = rows
		}
	}
	return nil
}

// checkCapacity takes each expert's count from next.
func (x *hostExecutor) checkCapacity() error {
	total, each := 0, x.call.outRows/len(x.next)
	for expert, count := range x.next {
		if !x.packed && count > each {
			return fmt.Errorf("expert %d gets %d rows, and dst has room for %d", x.comm.Rank()*len(x.next)+expert, count, each)
		}
		total += count
	}
	if total > x.call.outRows {
		return fmt.Errorf("rank %d gets %d rows, and dst has room for %d", x.comm.Rank(), total, x.call.outRows)
	}
	return nil
}

// deliverFrom gives a source's tokens their experts' next rows.
func (x *hostExecutor) deliverFrom(source int) (rows int32) {
	slot, out := x.slot(x.bank, x.inputs[source]), &x.call.out
	for i, c := range x.routes[source] {
		expert, ok := x.local(c)
		if !ok {
			continue
		}
		token, row := x.row(slot, i/int(x.topK), x.rowBytes), x.next[expert]
		copy(nth(out.Values.Bytes(), row, x.valueBytes), token)
		copy(nth(out.Scales.Bytes(), row, 4*x.scales), token[x.valueBytes:])
		x.rows[source][i] = int32(row)
		x.next[expert]++
		rows++
	}
	return rows
}

func (x *hostExecutor) weigh() error {
	if x.call.inRows != x.capacity {
		return fmt.Errorf("src has %d rows, and the latest dispatch had room for %d", x.call.inRows, x.capacity)
	}
	for source, choices := range x.routes {
		slot := x.slot(x.bank^1, x.own(uint32(source)))
		for t := range x.tokens(choices) {
			named := false
			for k, c := range nth(choices, t, x.topK) {
				if x.rankOf(c) == x.comm.Rank() {
					row := nth(x.rows[source], t, x.topK)[k]
					x.addWeighted(c.weight, nth(x.call.in.Values.Bytes(), int(row), x.resultBytes))
					named = true
				}
			}
			if named {
				x.drain(x.row(slot, t, x.resultBytes))
			}
		}
	}
	return nil
}

func (x *hostExecutor) sum(total bool) error {
	s := &x.hostSum
	if total {
		s = &x.total
		if tokens := x.tokens(x.routes[x.comm.Rank()]); x.call.outRows != tokens {
			return fmt.Errorf("dst has %d rows, and the latest dispatch had %d tokens", x.call.outRows, tokens)
		}
	}
	for i, source := range s.sources {
		terms, choices := nth(s.terms, i, uint32(x.comm.Size())), x.routes[source]
		for t := range x.tokens(choices) {
			orders := x.ordersOf(nth(choices, t, x.topK), terms)
			for _, order := range orders {
				x.addWeighted(1, x.row(x.slot(x.bank, terms[order].place), t, x.resultBytes))
			}
			if total {
				x.drain(nth(x.call.out.Values.Bytes(), t, x.resultBytes))
			} else if len(orders) > 0 {
				x.drain(x.row(x.slot(x.bank, x.own(s.slots[i])), t, x.resultBytes))
			}
		}
	}
	return nil
}

// ordersOf lists the terms that hold results for a token, each once and in order.
func (x *hostExecutor) ordersOf(token []choice, terms []term) []int32 {
	x.orders = x.orders[:0]
	for _, c := range token {
		if rank := x.rankOf(c); rank >= 0 && terms[rank].order >= 0 {
			x.orders = append(x.orders, terms[rank].order)
		}
	}
	slices.Sort(x.orders)
	return slices.Compact(x.orders)
}
