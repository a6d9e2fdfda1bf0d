package moe_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/moe"
)

func ExampleDispatcher() {
	ctx := context.Background()
	comms, err := ibchan.Local(ctx, 1, ibchan.Config{})
	if err != nil {
		panic(err)
	}
	defer comms[0].Close() //nolint:errcheck // It frees the dispatcher too.
	d, err := moe.New(ctx, comms[0], moe.Config{Experts: 3, TopK: 2, Hidden: 8, MaxTokens: 2, Packed: true})
	if err != nil {
		panic(err)
	}

	const one = 0x3f80 // in bfloat16
	tokens, rows, counts := slices.Repeat([]ibchan.BFloat16Bits{one}, 2*8), make([]ibchan.BFloat16Bits, 4*8), make([]int32, 3)
	err = d.Dispatch(ctx, moe.Received{Values: ibchan.Host(rows), Counts: ibchan.Host(counts)}, moe.Tokens{
		Values:  ibchan.Host(tokens),
		Experts: ibchan.Host([]int32{0, 2, 2, -1}),
		Weights: ibchan.Host([]float32{0.5, 1.5, 0.5, 0}),
	})
	if err != nil {
		panic(err)
	}
	// The experts would work on their rows here.
	err = d.Combine(ctx, ibchan.Host(tokens), ibchan.Host(rows))
	fmt.Printf("%v %#x %#x %v\n", counts, tokens[0], tokens[8], err)
	// Output: [1 0 2] 0x4000 0x3f00 <nil>
}
