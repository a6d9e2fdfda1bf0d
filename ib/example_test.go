package ib_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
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

// Rank 0 writes into the memory of rank 1, which takes no part.
func Example() {
	ctx := context.Background()
	fabric := sim.New(sim.Config{})
	var ranks [2]struct {
		mem    []byte
		region ib.Region
		cq     ib.CQ
		qp     ib.QP
	}
	for i := range ranks {
		r := &ranks[i]
		r.mem = must(unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
		nic := must(fabric.Open(ctx, ib.Member{Rank: i}))[0]
		defer func() { check(nic.Close()); check(unix.Munmap(r.mem)) }()
		r.region = must(nic.Register(ib.Buffer{Host: r.mem}, ib.RemoteWrite))
		r.cq = must(nic.NewCQ())
		r.qp = must(nic.NewQP(r.cq, 16))
	}
	from, to := ranks[0], ranks[1]
	check(from.qp.Connect(ctx, to.qp.Address()))
	check(to.qp.Connect(ctx, from.qp.Address()))

	n := copy(from.mem, "hello")
	check(from.qp.Post([]ib.WorkRequest{{
		Op: ib.Write, Length: uint32(n), Signaled: true,
		Local: from.region.Addr(), LocalKey: from.region.LocalKey(),
		Remote: to.region.Addr(), RemoteKey: to.region.RemoteKey(),
	}}))
	done, wake := make([]ib.Completion, 1), make(chan struct{}, 1)
	for from.cq.Poll(done) == 0 {
		from.cq.Arm(wake)
		<-wake
	}
	fmt.Println(done[0].Status == ib.Success, string(to.mem[:n]))
	// Output: true hello
}

func ExampleRouting_Routes() {
	m := ib.Routing{NICs: 2, QPsPerConnection: 2}
	for lane, route := range m.Routes(5, ib.Send) {
		fmt.Printf("lane %d: %+v\n", lane, route)
	}
	// Output:
	// lane 0: {Channel:5 Direction:send NIC:0 Index:0}
	// lane 1: {Channel:5 Direction:send NIC:1 Index:0}
	// lane 2: {Channel:5 Direction:send NIC:0 Index:1}
	// lane 3: {Channel:5 Direction:send NIC:1 Index:1}
}
