//go:build cgo

package main

// #include "request.h"
import "C"

import (
	"math"
	"math/bits"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/mixed"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/collectives/norm"
	"github.com/ibchan/ibchan/gpu"
)

type objectCall = C.ibchan_object_call

// callObject runs on the caller's thread, as enqueue does.
func callObject(r *request) error {
	call := r.call
	o, ok := objects.get(uint64(call.object))
	if !ok {
		return badArgument("the object is unknown, or it or its communicator has been destroyed")
	}
	if err := o.owner.checkRevoked(r); err != nil {
		return err
	}
	stream := o.owner.stream(r)
	switch made := o.Closer.(type) {
	case *norm.Norm:
		if call.function == C.FUNCTION_NORM {
			return o.allReduceNorm(made.On(stream), call)
		}
	case *mixed.Reducer:
		if call.function == C.FUNCTION_MIXED_ALL_REDUCE || call.function == C.FUNCTION_MIXED_REDUCE_SCATTER {
			return o.reduceMixed(made.On(stream), call)
		}
	case *moe.Dispatcher:
		if call.function == C.FUNCTION_DISPATCH {
			return o.dispatch(made.On(stream), call)
		}
		if call.function == C.FUNCTION_COMBINE {
			return o.combine(made.On(stream), call)
		}
	case *moe.AllToAll:
		if call.function == C.FUNCTION_ALL_TO_ALL {
			return o.allToAll(made.On(stream), call)
		}
	}
	return badArgument("the object is of another kind than the function takes")
}

// matrix returns a view of so many rows. If that is too long, the call refuses it.
func matrix(at, rows C.uint64_t, columns int, t ibchan.DataType) ibchan.Buffer {
	overflow, bytes := bits.Mul64(uint64(rows), uint64(columns*t.Size()))
	if overflow != 0 {
		bytes = math.MaxUint64
	}
	return ibchan.GPUBytes(gpu.Ptr(at), int(bytes), t)
}

func (o *object) allReduceNorm(n *norm.Norm, call *objectCall) error {
	hidden, t := int(o.config.hidden), types[o.config._type]
	tokens := func(at C.uint64_t) ibchan.Buffer { return matrix(at, call.src_rows, hidden, t) }
	return n.AllReduce(background, norm.Args{
		Dst: tokens(call.dst), ResidualOut: tokens(call.residual_out), Src: tokens(call.src), Residual: tokens(call.residual),
		Weight: matrix(call.weights, 1, hidden, t), Epsilon: float32(call.epsilon),
	})
}

func (o *object) reduceMixed(r *mixed.Reducer, call *objectCall) error {
	t, err := typeOf(call._type)
	if err != nil {
		return err
	}
	if call.op < 0 || int(call.op) >= len(operators) {
		return badArgument("the operator is %d; it must be ncclSum or ncclAvg", call.op)
	}
	dst, op := matrix(call.dst, call.dst_rows, 1, ibchan.Float32), operators[call.op]
	if call.function == C.FUNCTION_MIXED_ALL_REDUCE {
		return r.AllReduce(background, dst, matrix(call.src, call.dst_rows, 1, t), op, roundingOf(call))
	}
	return r.ReduceScatter(background, dst, matrix(call.src, call.dst_rows, o.owner.Size(), t), op, roundingOf(call))
}

func roundingOf(call *objectCall) mixed.Rounding {
	switch {
	case !bool(call.rounds):
		return mixed.Unrounded()
	case !bool(call.stochastic):
		return mixed.Nearest()
	case call.seed_at != 0:
		return mixed.StochasticFrom(matrix(call.seed_at, 1, 1, ibchan.Uint64))
	}
	return mixed.Stochastic(uint64(call.seed))
}

func (o *object) dispatch(d *moe.Dispatcher, call *objectCall) error {
	hidden, topK := int(o.config.hidden), int(o.config.top_k)
	src := moe.Tokens{
		Values:  matrix(call.src, call.src_rows, hidden, ibchan.BFloat16),
		Experts: matrix(call.routes, call.src_rows, topK, ibchan.Int32), Weights: matrix(call.weights, call.src_rows, topK, ibchan.Float32),
	}
	dst := moe.Received{Values: matrix(call.dst, call.dst_rows, hidden, ibchan.BFloat16), Counts: matrix(call.counts, 1, d.LocalExperts(), ibchan.Int32)}
	if o.config.fp8 {
		dst.Values = matrix(call.dst, call.dst_rows, hidden, ibchan.Float8E4M3)
		dst.Scales = matrix(call.scales, call.dst_rows, hidden/moe.ScaleGroup, ibchan.Float32)
	}
	switch {
	case !bool(call.receives):
		return d.DispatchSend(background, src)
	case !bool(call.sends):
		return d.DispatchRecv(background, dst)
	}
	return d.Dispatch(background, dst, src)
}

func (o *object) combine(d *moe.Dispatcher, call *objectCall) error {
	hidden := int(o.config.hidden)
	dst, src := matrix(call.dst, call.dst_rows, hidden, ibchan.BFloat16), matrix(call.src, call.src_rows, hidden, ibchan.BFloat16)
	switch {
	case !bool(call.receives):
		return d.CombineSend(background, src)
	case !bool(call.sends):
		return d.CombineRecv(background, dst)
	}
	return d.Combine(background, dst, src)
}

func (o *object) allToAll(a *moe.AllToAll, call *objectCall) error {
	rowBytes, ranks := int(o.config.hidden), o.owner.Size()
	dst, recvCounts := matrix(call.dst, call.dst_rows, rowBytes, ibchan.Uint8), matrix(call.counts, 1, ranks, ibchan.Int32)
	src, sendCounts := matrix(call.src, call.src_rows, rowBytes, ibchan.Uint8), matrix(call.routes, 1, ranks, ibchan.Int32)
	switch {
	case !bool(call.receives):
		return a.Send(background, src, sendCounts)
	case !bool(call.sends):
		return a.Recv(background, dst, recvCounts)
	}
	return a.Run(background, dst, recvCounts, src, sendCounts)
}
