// Hello sums a vector over all ranks. It is the program in the README.
//
//	bin/ibchan run -n 4 go run ./examples/hello
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
)

func main() {
	ctx := context.Background()
	comm, err := ibchan.Connect(ctx, ibchan.Config{}) // The launcher says which rank this is.
	check(err)
	group, err := collectives.New(comm)
	check(err)
	grads := []float32{1, float32(comm.Rank())}
	check(group.AllReduce(ctx, ibchan.Host(grads), ibchan.Host(grads), collectives.Sum))
	fmt.Println("rank", comm.Rank(), "has", grads)
	check(comm.Close())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
