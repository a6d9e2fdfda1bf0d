package tcp_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"runtime"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/tcp"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// One rank writes into the memory of another, which takes no part.
func Example() {
	ctx := context.Background()
	addr, secret := netip.MustParseAddr("127.0.0.1"), []byte(rand.Text())
	a := must(tcp.Fabric{}.Open(ctx, ib.Member{Rank: 0, Addr: addr, Secret: secret}))[0]
	b := must(tcp.Fabric{}.Open(ctx, ib.Member{Rank: 1, Addr: addr, Secret: secret}))[0]
	cq := must(a.NewCQ())
	near, far := must(a.NewQP(cq, 8)), must(b.NewQP(must(b.NewCQ()), 8))
	err := errors.Join(near.Connect(ctx, far.Address()), far.Connect(ctx, near.Address()))

	from, to := []byte("hello"), make([]byte, 5)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&from[0])
	pinner.Pin(&to[0])
	src := must(a.Register(ib.Buffer{Host: from}, 0))
	dst := must(b.Register(ib.Buffer{Host: to}, ib.RemoteWrite))

	err = errors.Join(err, near.Post([]ib.WorkRequest{{
		Op: ib.Write, Length: 5, Signaled: true,
		Local: src.Addr(), LocalKey: src.LocalKey(),
		Remote: dst.Addr(), RemoteKey: dst.RemoteKey(),
	}}))
	var done [1]ib.Completion
	for err == nil && cq.Poll(done[:]) == 0 {
		runtime.Gosched()
	}
	fmt.Println(string(to), done[0].Status == ib.Success, errors.Join(err, a.Close(), b.Close()))
	// Output: hello true <nil>
}
