package mlx5_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// word views 8 bytes of the queues as the NIC accesses them: all at once.
func word(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[:8][0])) }

// Post a NOP of the wrong size, as a faulty encoder might.
func Example() {
	ctx := context.Background()
	model := mlx5.NewModel(sim.New(sim.Config{}))
	nic := must(model.Open(ctx, ib.Member{}))[0].(ib.DirectNIC)
	near, far := must(nic.NewDirectQP(4)), must(nic.NewDirectQP(4))
	err := errors.Join(near.Connect(ctx, far.Address()), far.Connect(ctx, near.Address()))

	queues, be := near.Queues(), binary.BigEndian
	index := be.Uint32(queues.SendRecord)
	wqe := queues.WQEs[int(index)*queues.WQEBytes%len(queues.WQEs):]
	clear(wqe[:16])
	be.PutUint32(wqe, index<<8)
	be.PutUint32(wqe[4:], queues.Number<<8|2)
	record := be.AppendUint32(nil, (index+1)&0xffff)
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&queues.SendRecord[0])), binary.NativeEndian.Uint32(record))
	cqe := queues.CQEs[int(be.Uint32(queues.CQRecord))*queues.CQEBytes%len(queues.CQEs):]
	empty := word(cqe[56:]).Load()
	word(queues.Doorbell).Store(word(wqe).Load())

	for word(cqe[56:]).Load() == empty {
		runtime.Gosched()
	}
	fmt.Println(mlx5.Syndrome{Code: cqe[55], Vendor: cqe[54]})
	fmt.Println(near)
	fmt.Println(model.Stats().Violations, errors.Join(err, nic.Close()))
	// Output:
	// the NIC could not carry out the work queue entry (syndrome 0x02, vendor 0x68)
	// mlx5 model on sim0, rank 0's queue pair 0xabc101 to rank 0's queue pair 0xabc102; WQE 0xfffd was refused: ds is 2, and must be 1 for a NOP
	// 1 <nil>
}
