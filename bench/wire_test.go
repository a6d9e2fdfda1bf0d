package bench

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
)

func TestWireHalvesTheBytesAndIsChecked(t *testing.T) {
	onEachMemory(t, func(t *testing.T, memory ibchan.Memory) {
		for collective, laps := range map[Collective]int{ReduceScatter: 1, AllReduce: 2} {
			var table strings.Builder
			o := small(collective)
			o.Wire, o.Ops, o.Table = ibchan.BFloat16, []collectives.Op{collectives.Sum, collectives.Avg}, &table
			cfg := ibchan.Config{Memory: memory, Geometry: ibchan.Geometry{Channels: 2}, HostOf: func(rank int) string { return []string{"a", "a", "b"}[rank] }}
			report, err := jobOn(t, connect(t, cfg), o, func(*runner) {})
			require.NoError(t, err)
			require.Equal(t, "bfloat16", report.Wire)
			require.Contains(t, table.String(), "ibchan sends bfloat16")
			for _, row := range report.Rows {
				require.Equal(t, []any{"float", "mixed", laps * row.Bytes / 2}, []any{row.Type, row.Algo, *row.NICBytes})
			}

			report, err = job(t, memory, o, func(r *runner) { r.tamper = func(r *runner) { spoil(r, r.ours) } })
			require.ErrorIs(t, err, ErrWrong)
			require.Equal(t, 3, *report.Rows[0].Wrong)
		}
	})
}

func TestWireRefusals(t *testing.T) {
	for text, change := range map[string]func(*Options){
		"must be bfloat16, not float16": func(o *Options) { o.Wire = ibchan.Float16 },
		"not all_gather":                func(o *Options) { o.Collective = AllGather },
		"buffers of float32":            func(o *Options) { o.Types = []ibchan.DataType{ibchan.Float64} },
		"the operators sum and avg":     func(o *Options) { o.Ops = []collectives.Op{collectives.Max} },
		"no algorithm":                  func(o *Options) { o.Algorithm = collectives.Ring },
		"no groups":                     func(o *Options) { o.AggIters = 2 },
	} {
		o := Options{Collective: AllReduce, Wire: ibchan.BFloat16}
		change(&o)
		err := o.Validate(2)
		require.ErrorIs(t, err, ErrOptions)
		require.ErrorContains(t, err, text)
	}
	require.ErrorContains(t, TuneOptions{Options: Options{Collective: AllReduce, Wire: ibchan.BFloat16}}.Validate(2), "cannot be tuned")
}
