package bench

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/norm"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
)

// normModel is [AllReduceNorm].
type normModel struct{}

func (normModel) defaults() (int, []ibchan.DataType) {
	return 4096, []ibchan.DataType{ibchan.BFloat16, ibchan.Float16, ibchan.Float32}
}

func (normModel) validate(o Options, _ int) error {
	if !slices.Equal(o.Ops, []collectives.Op{collectives.Sum}) {
		return badOptions("%s only sums", o.Collective)
	}
	return nil
}

// normBytes is the size of each buffer. It holds the largest call, and at least a token of any type.
func normBytes(r *runner) int { return max(slices.Max(r.sizes()), 4*r.hidden()) }

func (normModel) need(r *runner) int { return 4*normBytes(r) + 4*r.hidden() }

func (normModel) enter(ctx context.Context, r *runner, comm *ibchan.Comm, stream gpu.Stream) (_ *entrant, err error) {
	w := &normed{extent: extent{bytes: normBytes(r)}, comm: comm, mem: r.mem, hidden: r.hidden(), norms: map[ibchan.DataType]*norm.Norm{}}
	for _, t := range r.Types {
		n, err := norm.New(ctx, comm, norm.Config{Hidden: w.hidden, Type: t})
		if err == nil {
			w.norms[t], r.closers = n.On(stream), append(r.closers, n)
		}
		if err := r.agree(ctx, err); err != nil {
			return nil, err
		}
	}
	for _, s := range []*store{&w.dst, &w.residualOut, &w.src, &w.residual} {
		if *s, err = r.mem.alloc(w.bytes); err != nil {
			return nil, err
		}
	}
	w.weight, err = r.mem.alloc(4 * w.hidden)
	r.report.Hidden = w.hidden
	m := method{algorithm: "fused", protocol: w.norms[r.Types[0]].Protocol(), inRankOrder: true}
	return &entrant{work: w, timed: w.run, checked: w.run, inPlace: true, method: always(m)}, err
}

// A normed workload takes its inputs from the pattern. Its residual is the table of sums from another phase, and its
// weights are the rank's own table.
type normed struct {
	extent
	comm                                    *ibchan.Comm
	mem                                     memory
	hidden                                  int
	norms                                   map[ibchan.DataType]*norm.Norm
	dst, residualOut, src, residual, weight store
	// These are the values of two tables for the type in use: the sums plus the residual, and the weights.
	added, weights []float64
}

const (
	normEpsilon = 1e-5
	// residualShift is how far the residual's phase is ahead of the input's.
	residualShift = 1000
)

// normError bounds the relative error of a normalized element: half a unit in the last place, and that of float32 arithmetic.
var normError = map[ibchan.DataType]float64{ibchan.BFloat16: 0x1.01p-8, ibchan.Float16: 0x1.02p-11, ibchan.Float32: 0x1p-19}

func (w *normed) args(s shape, call int) norm.Args {
	count := s.bytes / s.typ.Size()
	part := func(all store) ibchan.Buffer { return all(s.typ).Slice(call%w.steps(s)*count, count) }
	a := norm.Args{Src: part(w.src), Residual: part(w.residual), Weight: w.weight(s.typ).Slice(0, w.hidden), Epsilon: normEpsilon}
	a.Dst, a.ResidualOut = a.Src, a.Residual
	if !s.inPlace {
		a.Dst, a.ResidualOut = part(w.dst), part(w.residualOut)
	}
	return a
}

func (w *normed) run(ctx context.Context, s shape, n int) (time.Duration, error) {
	return w.mem.time(ctx, func() (err error) {
		for i := 0; i < n && err == nil; i++ {
			err = w.norms[s.typ].AllReduce(ctx, w.args(s, s.first+i))
		}
		return err
	})
}

func (w *normed) touch(t ibchan.DataType) error {
	p, name := newPattern(inputs, typeName(t), oracle.Sum, w.comm.Rank(), w.comm.Size()), typeName(t)
	residual := slices.Concat(p[expected][residualShift*t.Size():], p[expected][:residualShift*t.Size()])
	w.added, w.weights = oracle.Decode(name, oracle.Reduce(name, oracle.Sum, p[expected], residual)), oracle.Decode(name, p[input])
	return w.prepare(shape{typ: t, bytes: w.bytes}, 0)
}

// prepare writes the inputs last, since in place they cover the outputs.
func (w *normed) prepare(s shape, check int) error {
	a, first := w.args(s, 0), phase(s.bytes, check, 0)
	for _, f := range []struct {
		buffer ibchan.Buffer
		table  table
		phase  int
	}{
		{a.Dst, sentinel, first}, {a.ResidualOut, sentinel, first},
		{a.Src, input, first}, {a.Residual, expected, (first + residualShift) % period}, {a.Weight, input, 0},
	} {
		if err := w.mem.fill(f.buffer, f.table, f.phase); err != nil {
			return err
		}
	}
	return nil
}

// verify holds the new residual to the oracle's values, and the norm to one in float64.
func (w *normed) verify(s shape, check int, _ uint64) (wrong int, _ error) {
	a, first := w.args(s, 0), phase(s.bytes, check, 0)
	for at := 0; at < s.bytes/s.typ.Size(); at += w.hidden {
		added, err := w.values(a.ResidualOut.Slice(at, w.hidden))
		if err != nil {
			return 0, err
		}
		normalized, err := w.values(a.Dst.Slice(at, w.hidden))
		if err != nil {
			return 0, err
		}
		want := func(i int) float64 { return w.added[(first+at+i)%period] }
		var squares float64
		for i := range added {
			squares += want(i) * want(i)
		}
		rms, bound := math.Sqrt(squares/float64(w.hidden)+normEpsilon), normError[s.typ]
		for i := range added {
			if added[i] != want(i) {
				wrong++
			}
			// The smallest float16 is there for results that are denormal.
			if x := want(i) / rms * w.weights[i%period]; !(math.Abs(normalized[i]-x) <= bound*math.Abs(x)+0x1p-24) {
				wrong++
			}
		}
	}
	return wrong, nil
}

func (w *normed) values(b ibchan.Buffer) ([]float64, error) {
	raw, err := download(w.comm, b)
	return oracle.Decode(typeName(b.Type()), raw), err
}
