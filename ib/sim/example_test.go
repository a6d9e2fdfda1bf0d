package sim_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Cut the link between two ranks, to see how the code above it copes.
func Example() {
	ctx := context.Background()
	fabric := sim.New(sim.Config{Seed: 1, Reorder: true})
	a := must(fabric.Open(ctx, ib.Member{Rank: 0}))[0]
	b := must(fabric.Open(ctx, ib.Member{Rank: 1}))[0]
	cq := must(a.NewCQ())
	near, far := must(a.NewQP(cq, 8)), must(b.NewQP(must(b.NewCQ()), 8))
	err := errors.Join(near.Connect(ctx, far.Address()), far.Connect(ctx, near.Address()))

	fabric.Fail(0, 1, ib.RetriesExceeded)
	err = errors.Join(err, near.Post([]ib.WorkRequest{{Op: ib.Write, Signaled: true}}))
	wake := make(chan struct{}, 1)
	cq.Arm(wake)
	<-wake
	var done [1]ib.Completion
	cq.Poll(done[:])
	fmt.Println(done[0].Status)
	fmt.Println(errors.Join(err, a.Close(), b.Close()))
	// Output:
	// transport retries exceeded: the peer or the link is down (completion status 12)
	// <nil>
}
