package bench

import (
	"bytes"
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
)

// routed is the workload of dispatch and combine. Tokens and results are runs of a table of integers up to 4,
// and weights are integers up to 2. So with up to 32 experts every partial sum is exact in bfloat16.
type routed struct {
	routing
	cfg        moe.Config
	comm       *ibchan.Comm
	mem        memory
	dispatcher *moe.Dispatcher

	// table repeats after a period, and encoded is the same in bfloat16.
	table   []int16
	encoded []byte

	tokens            moe.Tokens
	received          moe.Received
	results, combined ibchan.Buffer
}

const (
	largestSum = 4 * 2 * 32
	// unwritten is a NaN, which no row holds.
	unwritten = 0xff
	// tokenItself is the k of a pick that stands for the token, and not for an expert's result.
	tokenItself = -1
)

func (w *routed) alloc() (err error) {
	random, values := rand.New(rand.NewPCG(3, 4)), make([]float64, period+w.cfg.Hidden)
	for i := range values {
		values[i] = [...]float64{-4, -3, -2, -1, 1, 2, 3, 4}[random.IntN(8)]
		values[i] = values[i%period]
		w.table = append(w.table, int16(values[i]))
	}
	w.encoded = oracle.Encode(oracle.BFloat16, values...)

	alloc := func(t ibchan.DataType, count int) ibchan.Buffer {
		s, failure := w.mem.alloc(count * t.Size())
		err = cmp.Or(err, failure)
		return s(t)
	}
	// The dispatch's output has a row more than it needs, which must stay unwritten.
	rows, _ := w.rows(w.cfg.MaxTokens)
	small, large := w.cfg.MaxTokens*w.cfg.Hidden, (len(rows)+1)*w.cfg.Hidden
	w.tokens = moe.Tokens{Values: alloc(ibchan.BFloat16, small), Experts: alloc(ibchan.Int32, len(w.experts)), Weights: alloc(ibchan.Float32, len(w.weights))}
	w.received = moe.Received{Values: alloc(ibchan.BFloat16, large), Counts: alloc(ibchan.Int32, len(w.picks))}
	w.results, w.combined = alloc(ibchan.BFloat16, large), alloc(ibchan.BFloat16, small)
	return err
}

func (w *routed) rowBytes() int { return 2 * w.cfg.Hidden }

func (w *routed) run(ctx context.Context, s shape, n int) (time.Duration, error) {
	values, choices := s.bytes/2, s.bytes/w.rowBytes()*w.cfg.TopK
	src := moe.Tokens{Values: w.tokens.Values.Slice(0, values), Experts: w.tokens.Experts.Slice(0, choices), Weights: w.tokens.Weights.Slice(0, choices)}
	return w.mem.time(ctx, func() (err error) {
		for i := 0; i < n && err == nil; i++ {
			if err = w.dispatcher.Dispatch(ctx, w.received, src); err == nil {
				err = w.dispatcher.Combine(ctx, w.combined.Slice(0, values), w.results)
			}
		}
		return err
	})
}

// phase returns where in the table a pick's row starts.
func (w *routed) phase(p pick, check int) int {
	return int(rand.NewPCG(uint64(p.source<<32|p.token), uint64(check<<8+p.k)).Uint64() % period)
}

func (w *routed) row(p pick, check int) []byte { return w.encoded[2*w.phase(p, check):][:w.rowBytes()] }

// fill writes the first n rows of b. It takes a few MiB at a time, which spares the host a copy of a GPU's buffer.
func (w *routed) fill(b ibchan.Buffer, n int, row func(i int) []byte) error {
	var rows []byte
	for first, i := 0, 0; i < n; i++ {
		if rows = append(rows, row(i)...); len(rows) < 4<<20 && i < n-1 {
			continue
		}
		if err := upload(w.comm, b.Slice(first*w.cfg.Hidden, len(rows)/2), rows); err != nil {
			return err
		}
		first, rows = i+1, rows[:0]
	}
	return nil
}

// compare counts the wrong elements in the first n rows of b.
func (w *routed) compare(b ibchan.Buffer, n int, row func(i int) []byte) (wrong int, _ error) {
	for first, most := 0, 4<<20/w.rowBytes()+1; first < n; first += most {
		count := min(most, n-first)
		got, err := download(w.comm, b.Slice(first*w.cfg.Hidden, count*w.cfg.Hidden))
		if err != nil {
			return 0, err
		}
		for i := range count {
			wrong += differing(got[i*w.rowBytes():][:w.rowBytes()], row(first+i), 2)
		}
	}
	return wrong, nil
}

func differing(got, want []byte, size int) (n int) {
	if bytes.Equal(got, want) {
		return 0
	}
	for i := 0; i < len(got); i += size {
		if !bytes.Equal(got[i:i+size], want[i:i+size]) {
			n++
		}
	}
	return n
}

func (w *routed) touch(ibchan.DataType) error {
	return cmp.Or(
		upload(w.comm, w.tokens.Experts, oracle.Encode(oracle.Int32, w.experts...)),
		upload(w.comm, w.tokens.Weights, oracle.Encode(oracle.Float32, w.weights...)),
		w.prepare(shape{bytes: w.tokens.Values.Len()}, 0))
}

func (w *routed) prepare(s shape, check int) error {
	tokens, blank := s.bytes/w.rowBytes(), bytes.Repeat([]byte{unwritten}, w.rowBytes())
	rows, _ := w.rows(tokens)
	return cmp.Or(
		w.fill(w.tokens.Values, tokens, func(t int) []byte { return w.row(pick{w.comm.Rank(), t, tokenItself}, check) }),
		w.fill(w.results, len(rows), func(i int) []byte { return w.row(rows[i], check) }),
		w.fill(w.received.Values, len(rows)+1, func(int) []byte { return blank }),
		w.fill(w.combined, tokens, func(int) []byte { return blank }),
		upload(w.comm, w.received.Counts, bytes.Repeat([]byte{unwritten}, w.received.Counts.Len())))
}

func (w *routed) verify(s shape, check int, _ uint64) (int, error) {
	tokens := s.bytes / w.rowBytes()
	rows, counts := w.rows(tokens)
	dispatched, errDispatched := w.compare(w.received.Values, len(rows)+1, func(i int) []byte {
		if i == len(rows) {
			return bytes.Repeat([]byte{unwritten}, w.rowBytes())
		}
		return w.row(pick{rows[i].source, rows[i].token, tokenItself}, check)
	})
	combined, errCombined := w.compare(w.combined, tokens, w.sums(check))
	got, err := download(w.comm, w.received.Counts)
	if err = cmp.Or(errDispatched, errCombined, err); err != nil {
		return 0, err
	}
	return dispatched + combined + differing(got, oracle.Encode(oracle.Int32, counts...), 4), nil
}

// sums returns a function that gives what a token must be combined to.
func (w *routed) sums(check int) func(token int) []byte {
	var encoded [2*largestSum + 1][2]byte
	for i := range encoded {
		encoded[i] = [2]byte(oracle.Encode(oracle.BFloat16, float64(i-largestSum)))
	}
	sum, row := make([]int16, w.cfg.Hidden), make([]byte, w.rowBytes())
	return func(token int) []byte {
		clear(sum)
		for k := range w.cfg.TopK {
			weight := int16(w.weights[token*w.cfg.TopK+k])
			for i, value := range w.table[w.phase(pick{w.comm.Rank(), token, k}, check):][:len(sum)] {
				sum[i] += weight * value
			}
		}
		for i, value := range sum {
			*(*[2]byte)(row[2*i:]) = encoded[value+largestSum]
		}
		return row
	}
}
