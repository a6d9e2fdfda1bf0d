// Command newcomer is the first program of someone who has just fetched ibchan.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	comm, err := ibchan.Connect(ctx, ibchan.Config{})
	if err != nil {
		return err
	}
	defer comm.Close()
	group, err := collectives.New(comm)
	if err != nil {
		return err
	}
	mine := float32(comm.Rank() + 1)
	shard, grads := make([]float32, 1), []float32{mine, 10 * mine}
	if err := group.ReduceScatter(ctx, ibchan.Host(shard), ibchan.Host(grads), collectives.Sum); err != nil {
		return err
	}
	fmt.Printf("rank %d has %v\n", comm.Rank(), shard[0])
	return nil
}
