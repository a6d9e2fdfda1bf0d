package bench_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/bench"
)

func ExampleRun() {
	ctx := context.Background()
	comms, err := ibchan.Local(ctx, 2, ibchan.Config{})
	if err != nil {
		log.Fatal(err)
	}
	options := bench.Options{Collective: bench.ReduceScatter, MinBytes: 1 << 10, MaxBytes: 1 << 14, StepFactor: 4}

	var ranks errgroup.Group
	for _, comm := range comms {
		ranks.Go(func() error {
			report, err := bench.Run(ctx, comm, options)
			if err == nil && comm.Rank() == 0 {
				for _, row := range report.Rows {
					fmt.Println(row.Bytes, "bytes over", report.Transport, "with", *row.Wrong, "wrong")
				}
			}
			return errors.Join(err, comm.Close())
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// 1024 bytes over nvl with 0 wrong
	// 4096 bytes over nvl with 0 wrong
	// 16384 bytes over nvl with 0 wrong
}
