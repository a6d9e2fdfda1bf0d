package bench

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/norm"
)

func smallNorm() Options {
	o := small(AllReduceNorm)
	o.Hidden, o.Types = 520, []ibchan.DataType{ibchan.BFloat16, ibchan.Float16, ibchan.Float32}
	return o
}

func TestNormSweepsWholeTokens(t *testing.T) {
	onEachMemory(t, func(t *testing.T, memory ibchan.Memory) {
		report, err := job(t, memory, smallNorm(), func(*runner) {})
		require.NoError(t, err)
		assert.Equal(t, 520, report.Hidden)
		var tokens []int
		for _, row := range report.Rows {
			tokens = append(tokens, row.Count/520)
			assert.Zero(t, row.Count%520+*row.Wrong+*row.InPlace.Wrong, "%+v", row)
		}
		assert.Equal(t, []int{0, 2, 94, 0, 2, 94, 0, 1, 47}, tokens)
	})
}

func TestNormCheckCatchesOneWrongElement(t *testing.T) {
	for name, output := range map[string]func(norm.Args) ibchan.Buffer{
		"dst": func(a norm.Args) ibchan.Buffer { return a.Dst }, "residual": func(a norm.Args) ibchan.Buffer { return a.ResidualOut },
	} {
		o := smallNorm()
		o.MinBytes = o.MaxBytes
		report, err := job(t, ibchan.HostMemory, o, func(r *runner) {
			r.tamper = func(r *runner) {
				w := r.ours.work.(*normed)
				r.ours.checked = func(ctx context.Context, s shape, n int) (time.Duration, error) {
					took, err := w.run(ctx, s, n)
					raw := output(w.args(s, 0)).Bytes()
					raw[len(raw)-1] ^= 0x20
					return took, err
				}
			}
		})
		require.ErrorIs(t, err, ErrWrong, name)
		for _, row := range report.Rows {
			assert.Equal(t, []int{3, 3}, []int{*row.Wrong, *row.InPlace.Wrong}, "%s %s", name, row.Type)
		}
	}
}

func TestNormRefusesBadOptions(t *testing.T) {
	for text, change := range map[string]func(*Options){
		"a multiple of 8":   func(o *Options) { o.Hidden = 12 },
		"from 1 to":         func(o *Options) { o.Hidden = -1 },
		"takes the types":   func(o *Options) { o.Types = []ibchan.DataType{ibchan.Int8} },
		"only sums":         func(o *Options) { o.Ops = []collectives.Op{collectives.Max} },
		"has no such call":  func(o *Options) { o.Peer = MPI },
		"no groups of call": func(o *Options) { o.AggIters = 2 },
	} {
		o := smallNorm()
		change(&o)
		_, err := job(t, ibchan.HostMemory, o, func(*runner) {})
		require.ErrorIs(t, err, ErrOptions, text)
		assert.ErrorContains(t, err, text)
	}
}
