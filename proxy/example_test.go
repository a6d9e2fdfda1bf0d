package proxy_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// Rank 0 puts a message in the memory of rank 1 and raises a counter behind it.
func Example() {
	const depth, counter, message, queue = 4, 0, 128, 1024 // the last three are offsets
	ctx := context.Background()
	fabric := sim.New(sim.Config{})
	var ranks [2]struct {
		mem    []byte
		region ib.Region
		pool   *proxy.Pool
		queue  *proxy.Queue
	}
	for i := range ranks {
		r := &ranks[i]
		r.mem = must(unix.Mmap(-1, 0, queue+proxy.QueueBytes(depth), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
		nics := must(fabric.Open(ctx, ib.Member{Rank: i}))
		r.region = must(nics[0].Register(ib.Buffer{Host: r.mem[:queue]}, ib.RemoteWrite|ib.RemoteAtomic))
		r.pool = must(proxy.NewPool(proxy.Config{NICs: nics, OnError: func(err *proxy.Error) { log.Print(err) }}))
		defer func() { check(r.pool.Close()); check(nics[0].Close()); check(unix.Munmap(r.mem)) }()
		r.queue = must(r.pool.NewQueue(proxy.QueueConfig{
			Memory: r.mem[queue:], Depth: depth, Peer: 1 - i,
			Routes: ib.Routing{NICs: 1, QPsPerConnection: 1}.Routes(0, ib.Send),
		}))
	}
	from, to := ranks[0], ranks[1]
	check(from.queue.Connect(ctx, to.queue.Addresses()))
	check(to.queue.Connect(ctx, from.queue.Addresses()))

	n := copy(from.mem[message:], "hello")
	posted := from.queue.TryPost(&proxy.Descriptor{
		Bytes: uint64(n), Add: 1,
		Local: from.region.Addr() + message, LocalKey: uint32(from.region.LocalKey()),
		Remote: to.region.Addr() + message, RemoteKey: uint32(to.region.RemoteKey()),
		Signal: to.region.Addr() + counter, SignalKey: uint32(to.region.RemoteKey()),
	})
	for !from.queue.Idle() {
		from.pool.Help()
	}
	fmt.Println(posted, from.queue.Completed(), string(to.mem[message:][:n]), to.mem[counter])
	// Output: true 1 hello 1
}
