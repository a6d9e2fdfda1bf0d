package norm_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/norm"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/dtype"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var types = []ibchan.DataType{ibchan.BFloat16, ibchan.Float16, ibchan.Float32}

const epsilon = 1e-5

// A problem is the inputs of a call, by rank.
type problem struct {
	norm.Config
	src, residual, weight [][]byte
}

func (p problem) typ() oracle.Type { return oracle.Type(dtype.Type(p.Type).BenchName()) }
func (p problem) tokenBytes() int  { return p.Hidden * p.Type.Size() }

// newProblem has magnitudes so mixed that the order of a sum shows. Its second token also has zeros, infinities, NaNs
// and denormals, its third only zeros of both signs, and its fourth an input with every bit set.
func newProblem(cfg norm.Config, ranks, tokens int, seed uint64) problem {
	p, random := problem{Config: cfg}, rand.New(rand.NewPCG(seed, 1))
	draw := func(tokens int) []byte {
		values := make([]float64, tokens*cfg.Hidden)
		for i := range values {
			values[i] = math.Ldexp(random.NormFloat64(), random.IntN(8)-4)
			if i/cfg.Hidden == 2 {
				values[i] *= 0
			}
		}
		raw := oracle.Encode(p.typ(), values...)
		if tokens > 3 {
			copy(raw[p.tokenBytes():], oracle.Random(p.typ(), cfg.Hidden, random.Uint64()))
			copy(raw[3*p.tokenBytes():], bytes.Repeat([]byte{0xff}, 16))
		}
		return raw
	}
	for range ranks {
		p.src, p.residual, p.weight = append(p.src, draw(tokens)), append(p.residual, draw(tokens)), append(p.weight, draw(1))
	}
	return p
}

// slice returns the problem of some of the tokens.
func (p problem) slice(first, count int) problem {
	part := problem{Config: p.Config, weight: p.weight}
	for rank := range p.src {
		part.src = append(part.src, p.src[rank][first*p.tokenBytes():][:count*p.tokenBytes()])
		part.residual = append(part.residual, p.residual[rank][first*p.tokenBytes():][:count*p.tokenBytes()])
	}
	return part
}

// A result is one rank's outputs.
type result struct{ dst, residual []byte }

// solve returns the bits that every rank must get. The sums are the oracle's. The norms are those of a single rank
// on host memory, which must be near the norms in float64.
func (p problem) solve(t *testing.T) (want []result) {
	t.Helper()
	alone := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 1}, len(p.src[0])+p.tokenBytes())
	alone.open(t, p.Config)
	sum := oracle.Reduce(p.typ(), oracle.Sum, p.src...)
	for rank := range p.src {
		got := alone.run(t, problem{p.Config, [][]byte{sum}, p.residual[rank:], p.weight[rank:]}, false)[0]
		ranktest.RequireBytes(t, oracle.Reduce(p.typ(), oracle.Sum, sum, p.residual[rank]), got.residual, "the new residual")
		p.requireNorm(t, got, oracle.Decode(p.typ(), p.weight[rank]))
		want = append(want, got)
	}
	return want
}

// tolerance is half a unit in the last place, and some for the arithmetic in float32.
var tolerance = map[ibchan.DataType]float64{ibchan.BFloat16: 0x1.01p-8, ibchan.Float16: 0x1.02p-11, ibchan.Float32: 0x1p-19}

func (p problem) requireNorm(t *testing.T, r result, weights []float64) {
	t.Helper()
	added, got := oracle.Decode(p.typ(), r.residual), oracle.Decode(p.typ(), r.dst)
	for at := 0; at < len(added); at += p.Hidden {
		var squares float64
		for _, x := range added[at:][:p.Hidden] {
			squares += x * x
		}
		if squares > math.MaxFloat32 {
			squares = math.Inf(1)
		}
		for i, weight := range weights {
			x, y := added[at+i]/math.Sqrt(squares/float64(p.Hidden)+epsilon)*weight, got[at+i]
			if math.IsNaN(x) != math.IsNaN(y) || math.Abs(x-y) > tolerance[p.Type]*math.Abs(x)+0x1p-24 {
				t.Fatalf("element %d of token %d is %v, and should be %v", i, at/p.Hidden, y, x)
			}
		}
	}
}

// A job is ranks that one test drives, each with room for the five buffers of a call.
type job struct {
	ranks  []ranktest.Rank
	arenas []ranktest.Arena
	norms  []*norm.Norm
	stride int
}

const guardBytes = 64

func start(t *testing.T, j ranktest.Job, bufferBytes int) *job {
	t.Helper()
	return startOn(t, ranktest.Start(t, j), bufferBytes)
}

func startOn(t *testing.T, ranks []ranktest.Rank, bufferBytes int) *job {
	t.Helper()
	started := &job{ranks: ranks, norms: make([]*norm.Norm, len(ranks)), stride: bufferBytes + guardBytes}
	for _, r := range started.ranks {
		started.arenas = append(started.arenas, r.NewArena(t, 5*started.stride))
	}
	return started
}

// open gives each rank a new Norm, and requires the protocol that the job should have.
func (j *job) open(t *testing.T, cfg norm.Config) {
	t.Helper()
	require.NoError(t, errors.Join(ranktest.All(j.ranks, func(r ranktest.Rank) error {
		n, err := norm.New(t.Context(), r.Comm, cfg)
		j.norms[r.Rank()] = n.On(r.Stream)
		return err
	})...))
	r, want := j.ranks[0], channel.Simple
	if r.Device() != nil && r.Topology().Mapped && r.Size() > 1 && r.Size() <= 8 {
		want = channel.LL
	}
	require.Equal(t, want, j.norms[0].Protocol())
}

// The buffers' places in an arena.
const (
	dstAt = iota
	residualOutAt
	srcAt
	residualAt
	weightAt
)

// prepare writes a rank's inputs among sentinels.
func (j *job) prepare(p problem, rank int, inPlace bool) norm.Args {
	arena := j.arenas[rank]
	arena.WriteSentinels(0, 5*j.stride)
	put := func(at int, data []byte) ibchan.Buffer {
		if at >= srcAt {
			arena.Write(at*j.stride, data)
		}
		return arena.Buffer(at*j.stride, len(data), p.Type)
	}
	a := norm.Args{
		Dst: put(dstAt, p.src[rank]), ResidualOut: put(residualOutAt, p.src[rank]),
		Src: put(srcAt, p.src[rank]), Residual: put(residualAt, p.residual[rank]), Weight: put(weightAt, p.weight[rank]), Epsilon: epsilon,
	}
	if inPlace {
		a.Dst, a.ResidualOut = a.Src, a.Residual
	}
	return a
}

// results returns the outputs, and requires that nothing else has changed.
func (j *job) results(t *testing.T, p problem, inPlace bool) (got []result) {
	t.Helper()
	for rank, arena := range j.arenas {
		n, first := len(p.src[rank]), dstAt
		if inPlace {
			first = srcAt
		}
		all, want := bytes.Clone(arena.Read(0, 5*j.stride)), ranktest.Sentinels(5*j.stride)
		r := result{all[first*j.stride:][:n], all[(first+1)*j.stride:][:n]}
		for _, part := range []struct {
			at   int
			data []byte
		}{{srcAt, p.src[rank]}, {residualAt, p.residual[rank]}, {weightAt, p.weight[rank]}, {first, r.dst}, {first + 1, r.residual}} {
			copy(want[part.at*j.stride:], part.data)
		}
		ranktest.RequireBytes(t, want, all, "all but the outputs")
		got = append(got, r)
	}
	return got
}

// each has all ranks enqueue something, and waits for it.
func (j *job) each(t *testing.T, f func(rank int) error) []error {
	return ranktest.Finish(t.Context(), j.ranks, func(r ranktest.Rank) error { return f(r.Rank()) })
}

func (j *job) prepareAll(p problem, inPlace bool) (args []norm.Args) {
	for rank := range j.ranks {
		args = append(args, j.prepare(p, rank, inPlace))
	}
	return args
}

func (j *job) run(t *testing.T, p problem, inPlace bool) []result {
	t.Helper()
	args := j.prepareAll(p, inPlace)
	require.NoError(t, errors.Join(j.each(t, func(rank int) error { return j.norms[rank].AllReduce(t.Context(), args[rank]) })...))
	return j.results(t, p, inPlace)
}

// requireResults compares got with as much of want, from a byte on.
func requireResults(t *testing.T, want []result, from int, got []result, what string) {
	t.Helper()
	for rank, r := range got {
		ranktest.RequireBytes(t, want[rank].residual[from:][:len(r.residual)], r.residual, fmt.Sprint(what, ": the residual of rank ", rank))
		ranktest.RequireBytes(t, want[rank].dst[from:][:len(r.dst)], r.dst, fmt.Sprint(what, ": the norm of rank ", rank))
	}
}
