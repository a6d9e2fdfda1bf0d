package norm_test

import (
	"context"
	"fmt"
	"log"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/norm"
)

// Two ranks end a layer, in place, on one token.
func Example() {
	ctx := context.Background()
	comms, err := ibchan.Local(ctx, 2, ibchan.Config{Memory: ibchan.HostMemory})
	if err != nil {
		log.Fatal(err)
	}
	var ranks errgroup.Group
	for _, comm := range comms {
		ranks.Go(func() error {
			defer comm.Close() //nolint:errcheck // The call has reported any failure.
			n, err := norm.New(ctx, comm, norm.Config{Hidden: 4, Type: ibchan.Float32})
			if err != nil {
				return err
			}
			x, residual, weight := []float32{1, 1, -2, 0}, slices.Repeat([]float32{1}, 4), []float32{1, 2, 1, 1}
			if comm.Rank() == 1 {
				x = []float32{0, 0, -1, 1}
			}
			a := norm.Args{Src: ibchan.Host(x), Residual: ibchan.Host(residual), Weight: ibchan.Host(weight)}
			a.Dst, a.ResidualOut = a.Src, a.Residual
			if err := n.AllReduce(ctx, a); err != nil {
				return err
			}
			if comm.Rank() == 0 {
				fmt.Println(residual, x)
			}
			return n.Close()
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output: [2 2 -2 2] [1 2 -1 1]
}
