package channel_test

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A message that fits the ring can be sent before its receiver is ready.
func Example() {
	ctx := context.Background()
	comms := must(ibchan.Local(ctx, 2, ibchan.Config{}))
	to, from := must(comms[0].Sender(1, 0)), must(comms[1].Receiver(0, 0))

	message := make([]byte, 5)
	err := errors.Join(to.Send(ctx, []byte("hello")), from.Recv(ctx, message))
	fmt.Println(string(message), errors.Join(err, comms[0].Close(), comms[1].Close()))
	// Output: hello <nil>
}

func ExampleSender_PutSignal() {
	ctx := context.Background()
	comms := must(ibchan.Local(ctx, 2, ibchan.Config{}))
	windows := make([]*channel.Window, 2)
	var ranks errgroup.Group
	for rank, comm := range comms {
		ranks.Go(func() (err error) {
			windows[rank], err = comm.NewWindow(ctx, 8)
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		panic(err)
	}

	// Rank 0 names both ranges by its own window. Rank 1 only waits.
	w := windows[0]
	copy(w.Bytes(), "data")
	err := errors.Join(
		must(comms[0].Sender(1, 0)).PutSignal(ctx, w.Slice(4, 4), w.Slice(0, 4)),
		must(comms[1].Receiver(0, 0)).Wait(ctx, 1))
	fmt.Printf("%q\n", windows[1].Bytes())
	fmt.Println(errors.Join(err, comms[0].Close(), comms[1].Close()))
	// Output:
	// "\x00\x00\x00\x00data"
	// <nil>
}
