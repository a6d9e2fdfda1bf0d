package mixed_test

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/ibchan/ibchan/collectives/mixed"
	"github.com/ibchan/ibchan/collectives/plan"
)

// The oracle follows the package's documentation, an element at a time, and rounds by arithmetic instead of by bits.

const largestBFloat16 = 0x1.fep127

// rounded returns v as a bfloat16. up says whether to go away from zero, given the nearer neighbour to zero as a
// multiple of the gap between the two, and how far across the gap v is.
func rounded(v float32, up func(multiple, fraction float64) bool) float32 {
	x := float64(v)
	if math.IsNaN(x) || math.IsInf(x, 0) {
		return v
	}
	_, exponent := math.Frexp(x)
	gap := math.Ldexp(1, max(exponent, -125)-8)
	multiple, fraction := math.Modf(math.Abs(x) / gap)
	if up(multiple, fraction) {
		multiple++
	}
	return float32(math.Copysign(min(multiple*gap, largestBFloat16), x))
}

// sent returns what arrives when a rank sends v as element i of an owner's shard.
func (t trial) sent(v float32, rank, owner, i int) float32 {
	switch t.rounding {
	case unrounded:
		return v
	case nearest:
		return rounded(v, func(multiple, fraction float64) bool {
			return fraction > 0.5 || fraction == 0.5 && math.Mod(multiple, 2) == 1
		})
	}
	word := mixed.Philox(t.seed, uint32(i/8), 0, uint32(owner), uint32(rank))[i%8/2]
	chance := float64([]uint16{uint16(word), uint16(word >> 16)}[i%2]) / 65536
	return rounded(v, func(_, fraction float64) bool { return fraction+chance >= 1 })
}

// want returns the whole result, of which a reduce-scatter gives each rank a part.
func (t trial) want(inputs [][]float32, hostOf, rails []int) []float32 {
	ranks, hosts := len(inputs), make([][]int, slices.Max(hostOf)+1)
	for rank, host := range hostOf {
		hosts[host] = append(hosts[host], rank)
	}
	relayOf, _ := plan.Relays(plan.Job{Ranks: ranks, Hosts: hostOf, Rails: rails})
	shard := t.count
	if t.allReduce {
		shard = (t.count + 8*ranks - 1) / (8 * ranks) * 8
	}
	result := make([]float32, len(inputs[0]))
	for at := range result {
		owner, i := at/shard, at%shard
		var parts []float32
		for _, host := range slices.Concat(hosts[hostOf[owner]:], hosts[:hostOf[owner]]) {
			relay := relayOf(host[0], owner)
			var terms []float32
			for _, rank := range host {
				terms = append(terms, t.passed(inputs[rank][at], rank, relay, owner, i))
			}
			parts = append(parts, t.passed(total(terms), relay, owner, owner, i))
		}
		result[at] = total(parts)
		if t.average {
			result[at] /= float32(ranks)
		}
		if t.allReduce {
			result[at] = t.sent(result[at], owner, owner, i)
		}
		if math.IsNaN(float64(result[at])) {
			result[at] = math.Float32frombits(0x7fffffff)
		}
	}
	return result
}

func (t trial) passed(v float32, from, to, owner, i int) float32 {
	if from == to {
		return v
	}
	return t.sent(v, from, owner, i)
}

func total(terms []float32) float32 {
	sum := terms[0]
	for _, v := range terms[1:] {
		sum += v
	}
	return sum
}

// awkward has zeros, subnormals, ties, the largest numbers, infinities, and NaNs whose upper half alone is an infinity.
var awkward = []uint32{
	0, 1, 0x8000, 0x18000, 0x7fffff, 0x3f808000, 0x3f818000, 0x3fffffff,
	0x7f7effff, 0x7f7f0000, 0x7f7f8000, 0x7f7fffff, 0x7f800000, 0x7f800001, 0x7f810000, 0x7fffffff,
}

// inputs returns each rank's input. A few columns have one awkward value, or one for each rank.
func (t trial) inputs(ranks int) [][]float32 {
	random := rand.New(rand.NewPCG(t.seed, uint64(t.count)))
	inputs := make([][]float32, ranks)
	for i := range t.inputCount(ranks) {
		kind, chosen := random.IntN(16), random.IntN(ranks)
		for rank := range inputs {
			bits := math.Float32bits(float32(random.NormFloat64()))
			switch {
			case t.input != nil:
				bits = math.Float32bits(t.input(rank, i))
			case kind == 0 || kind == 1 && rank == chosen:
				bits = awkward[random.IntN(len(awkward))] | random.Uint32()&(1<<31)
			case kind == 1:
				bits = 1 << 31
			}
			if t.narrow {
				bits &^= 0xffff
			}
			inputs[rank] = append(inputs[rank], math.Float32frombits(bits))
		}
	}
	return inputs
}

func encode(values []float32, narrow bool) (b []byte) {
	for _, v := range values {
		if narrow {
			b = binary.LittleEndian.AppendUint16(b, uint16(math.Float32bits(v)>>16))
		} else {
			b = binary.LittleEndian.AppendUint32(b, math.Float32bits(v))
		}
	}
	return b
}

func decode(b []byte) (values []float32) {
	for word := range slices.Chunk(b, 4) {
		values = append(values, math.Float32frombits(binary.LittleEndian.Uint32(word)))
	}
	return values
}
