package mixed_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/mixed"
)

// Each rank keeps its own term as float32, and gets the other's as bfloat16, which has no 257.
func Example() {
	ctx := context.Background()
	comms, err := ibchan.Local(ctx, 2, ibchan.Config{})
	if err != nil {
		log.Fatal(err)
	}
	gradients, shards := [][]float32{{257, 257}, {0.5, 0.5}}, [][]float32{{0}, {0}}

	reduce := func(comm *ibchan.Comm, shard, all []float32) error {
		reducer, err := mixed.New(ctx, comm, mixed.Config{})
		if err != nil {
			return err
		}
		err = reducer.ReduceScatter(ctx, ibchan.Host(shard), ibchan.Host(all), collectives.Sum, mixed.Nearest())
		return errors.Join(err, reducer.Close())
	}

	var ranks errgroup.Group
	for rank, comm := range comms {
		ranks.Go(func() error { return errors.Join(reduce(comm, shards[rank], gradients[rank]), comm.Close()) })
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(shards)
	// Output: [[257.5] [256.5]]
}
