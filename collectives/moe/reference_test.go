package moe_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// A batch is one rank's input.
type batch struct {
	tokens  int
	values  []byte
	experts []float64
	weights []float64
}

// A layer is the input of all ranks, from which the outputs follow. It shares no code with package moe.
type layer struct {
	moe.Config
	hosts   []int
	batches []batch
}

// A router gives a rank's number of tokens, and each of their experts.
type router struct {
	tokens func(r *rand.Rand, cfg moe.Config, rank int) int
	expert func(r *rand.Rand, cfg moe.Config) int
}

var (
	full = func(_ *rand.Rand, cfg moe.Config, _ int) int { return cfg.MaxTokens }
	// mixed also names some experts twice, and some none.
	mixed = router{
		func(r *rand.Rand, cfg moe.Config, _ int) int { return r.IntN(cfg.MaxTokens + 1) },
		func(r *rand.Rand, cfg moe.Config) int { return max(r.IntN(cfg.Experts*5/4+1)-cfg.Experts/4-1, -1) },
	}
	uniform     = router{full, func(r *rand.Rand, cfg moe.Config) int { return r.IntN(cfg.Experts) }}
	noTokens    = router{func(*rand.Rand, moe.Config, int) int { return 0 }, nil}
	noExperts   = router{full, func(*rand.Rand, moe.Config) int { return -1 }}
	toOneExpert = router{full, func(_ *rand.Rand, cfg moe.Config) int { return cfg.Experts - 1 }}
	fromOneRank = router{func(_ *rand.Rand, cfg moe.Config, rank int) int { return cfg.MaxTokens * (1 - min(rank, 1)) }, uniform.expert}
)

func newLayer(cfg moe.Config, hosts []int, route router, seed uint64) *layer {
	l, r := &layer{Config: cfg, hosts: hosts}, rand.New(rand.NewPCG(seed, 0))
	for rank := range hosts {
		b := batch{tokens: route.tokens(r, cfg, rank)}
		for range b.tokens {
			b.values = append(b.values, randomRow(r, cfg.Hidden)...)
			for range cfg.TopK {
				b.experts, b.weights = append(b.experts, float64(route.expert(r, cfg))), append(b.weights, float64(float32(r.NormFloat64())))
			}
		}
		l.batches = append(l.batches, b)
	}
	return l
}

// randomRow has infinities, NaNs and denormals in some rows, and in others only numbers, which may be tiny.
func randomRow(r *rand.Rand, n int) []byte {
	if r.IntN(4) == 0 {
		return oracle.Random(oracle.BFloat16, n, r.Uint64())
	}
	values, exponent := make([]float64, n), -r.IntN(24)
	for i := range values {
		values[i] = math.Ldexp(r.NormFloat64(), exponent+r.IntN(16))
	}
	return oracle.Encode(oracle.BFloat16, values...)
}

func (l *layer) local() int { return (l.Experts + len(l.hosts) - 1) / len(l.hosts) }

// A pick is the k'th expert of a source's token.
type pick struct{ source, token, k int }

func (l *layer) picks(expert int) (picks []pick) {
	for source, b := range l.batches {
		for i, e := range b.experts {
			if int(e) == expert {
				picks = append(picks, pick{source, i / l.TopK, i % l.TopK})
			}
		}
	}
	return picks
}

// An output is where a rank's picks belong, with the least capacity that holds them and spare rows more.
type output struct {
	rows   int
	rowOf  map[pick]int
	counts []float64
}

func (l *layer) output(rank, spare int) output {
	o, most := output{rowOf: map[pick]int{}}, 0
	for e := range l.local() {
		n := len(l.picks(rank*l.local() + e))
		o.counts, most = append(o.counts, float64(n)), max(most, n)
	}
	for e := range l.local() {
		picks := l.picks(rank*l.local() + e)
		for i, p := range picks {
			o.rowOf[p] = o.rows + i
		}
		if l.Packed {
			o.rows += len(picks)
		} else {
			o.rows += most + spare
		}
	}
	if l.Packed {
		o.rows += spare
	}
	return o
}

// received returns a dispatch's output, with sentinels in the rows that get nothing.
func (l *layer) received(o output) (values, scales []byte) {
	valueBytes, scaleBytes := 2*l.Hidden, 0
	if l.FP8 {
		valueBytes, scaleBytes = l.Hidden, 4*l.Hidden/moe.ScaleGroup
	}
	values, scales = ranktest.Sentinels(o.rows*valueBytes), ranktest.Sentinels(o.rows*scaleBytes)
	for p, row := range o.rowOf {
		v, s := l.batches[p.source].values[2*l.Hidden*p.token:][:2*l.Hidden], []byte(nil)
		if l.FP8 {
			v, s = quantized(v)
		}
		copy(values[row*valueBytes:], v)
		copy(scales[row*scaleBytes:], s)
	}
	return values, scales
}

func quantized(token []byte) (values, scales []byte) {
	for group := range slices.Chunk(oracle.Decode(oracle.BFloat16, token), 128) {
		largest := float32(1e-4)
		for _, x := range group {
			if !math.IsNaN(x) {
				largest = max(largest, float32(math.Abs(x)))
			}
		}
		for i, x := range group {
			group[i] = float64(float32(x) * (448 / largest))
		}
		values = append(values, oracle.Encode(oracle.Float8E4M3, group...)...)
		scales = append(scales, oracle.Encode(oracle.Float32, float64(largest/448))...)
	}
	return values, scales
}

// result is what an expert makes of a pick.
func (l *layer) result(p pick) []byte {
	return randomRow(rand.New(rand.NewPCG(uint64(p.source), uint64(p.token*l.TopK+p.k))), l.Hidden)
}

func (l *layer) results(o output) []byte {
	rows := ranktest.Sentinels(o.rows * 2 * l.Hidden)
	for p, row := range o.rowOf {
		copy(rows[row*2*l.Hidden:], l.result(p))
	}
	return rows
}

// combined returns a rank's output of the combine: what an allreduce by hosts makes of the ranks' weighted sums.
func (l *layer) combined(source int) []byte {
	b, parts := l.batches[source], make([][]byte, len(l.hosts))
	for token := range b.tokens {
		for rank := range parts {
			sum := make([]float64, l.Hidden)
			for k := range l.TopK {
				if e := int(b.experts[token*l.TopK+k]); e < 0 || e/l.local() != rank {
					continue
				}
				for i, x := range oracle.Decode(oracle.BFloat16, l.result(pick{source, token, k})) {
					sum[i] = float64(float32(sum[i]) + float32(float32(b.weights[token*l.TopK+k])*float32(x)))
				}
			}
			parts[rank] = append(parts[rank], oracle.Encode(oracle.BFloat16, sum...)...)
		}
	}
	// Every sum starts from +0, as if each host had one more rank.
	hosts := slices.Clone(l.hosts)
	for host := range slices.Max(l.hosts) + 1 {
		hosts, parts = append(hosts, host), append(parts, bytes.Repeat([]byte{0}, len(parts[0])))
	}
	return oracle.ReduceByHost(oracle.BFloat16, oracle.Sum, hosts, parts...)
}

// crossings counts the tokens of a source that name an expert on a host.
func (l *layer) crossings(source, host int) (n int) {
	for token := range slices.Chunk(l.batches[source].experts, l.TopK) {
		if slices.ContainsFunc(token, func(e float64) bool { return e >= 0 && l.hosts[int(e)/l.local()] == host }) {
			n++
		}
	}
	return n
}
