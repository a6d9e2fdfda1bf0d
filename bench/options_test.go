package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "8": 8, "8B": 8, "1k": 1024, ".5K": 512, "32MB": 33554432, "4MiB": 4194304, "1.5G": 1610612736,
	} {
		got, err := ParseSize(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "K", "-1", "1T", "1e3", "NaN", "0x10", "1 K", "1KK", "8iB", "99999999999999999999G"} {
		_, err := ParseSize(text)
		assert.ErrorContains(t, err, `"`+text+`"`)
	}
}

func TestSizes(t *testing.T) {
	sizes := func(first, last, step, factor int) []int {
		return Options{MinBytes: first, MaxBytes: last, StepBytes: step, StepFactor: factor}.sizes()
	}
	assert.Equal(t, []int{8, 32, 128}, sizes(8, 128, 1, 4))
	assert.Equal(t, []int{0, 1, 2, 4}, sizes(0, 7, 1, 2))
	assert.Equal(t, []int{10, 20, 30}, sizes(10, 35, 10, 1))
	assert.Equal(t, []int{5}, sizes(5, 5, 0, 1))
}

func TestValidate(t *testing.T) {
	require.NoError(t, Defaults(reduceScatter).Validate(1))
	for want, spoil := range map[string]func(*Options){
		`"barrier": use reduce_scatter,`:    func(o *Options) { o.Collective = "barrier" },
		"the root is 1":                     func(o *Options) { o.Root = 1 },
		"use auto, direct, ring, tree":      func(o *Options) { o.Collective, o.Algorithm = reduce, collectives.PAT },
		"sendrecv has no algorithm":         func(o *Options) { o.Collective, o.Plan = sendRecv, &plan.Plan{} },
		"not both":                          func(o *Options) { o.Algorithm, o.Plan = collectives.Ring, &plan.Plan{} },
		"zero_copy needs registered":        func(o *Options) { o.Algorithm = collectives.ZeroCopy },
		"64 MiB, is above the last, 32 MiB": func(o *Options) { o.MinBytes *= 2 },
		"take larger steps":                 func(o *Options) { o.MinBytes, o.StepBytes = 8, 0 },
		"number of iterations is 0":         func(o *Options) { o.Iters = 0 },
		"number of rounds is -1":            func(o *Options) { o.Rounds = -1 },
		"graph replays is -1":               func(o *Options) { o.Replays = -1 },
		"data types":                        func(o *Options) { o.Types = []ibchan.DataType{99} },
		"operators":                         func(o *Options) { o.Ops = nil },
		`"gloo": use nccl`:                  func(o *Options) { o.Peer = "gloo" },
		"put needs two ranks":               func(o *Options) { o.Collective = put },
		"signal has no peer":                func(o *Options) { o.Collective, o.Peer = signal, "nccl" },
		"the peer ibrc needs two ranks":     func(o *Options) { o.Peer = "ibrc" },
	} {
		o := Defaults(reduceScatter)
		spoil(&o)
		err := o.Validate(1)
		require.ErrorIs(t, err, ErrOptions, want)
		require.ErrorContains(t, err, want)
	}
	o := Defaults(put)
	o.Algorithm = collectives.Ring
	assert.ErrorContains(t, o.Validate(2), "put has no algorithm")
}
