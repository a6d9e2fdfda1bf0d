// Package nccl calls NVIDIA's NCCL, which it opens at run time, so that
// benchmarks can run it beside ibchan.
//
// Calls on a communicator need the device's context to be current, as in
// gpu.Device.Do, and cost one call into C.
package nccl

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/dtype"
	"github.com/ibchan/ibchan/internal/fault"
)

// An ID tells the ranks of a new communicator where to meet.
type ID [128]byte

// A Collective is one that NCCL has a function for. The zero value is none.
type Collective int

// The collectives.
const (
	ReduceScatter Collective = iota + 1
	AllGather
	AllReduce
	Broadcast
	Reduce
)

// A Type is an ncclDataType_t.
type Type int

// An Op is an ncclRedOp_t.
type Op int

// Types and Ops hold NCCL's numbers under nccl-tests' names.
var (
	Types = typesByName()
	Ops   = map[string]Op{"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
)

func typesByName() map[string]Type {
	types := make(map[string]Type)
	for _, t := range dtype.All() {
		types[t.BenchName()] = Type(t.NCCL())
	}
	return types
}

// An Algorithm is one that a call must run by. $NCCL_ALGO and $NCCL_PROTO override it.
type Algorithm int

// Default leaves the choice to NCCL, and the others use its Simple protocol.
const (
	Default Algorithm = iota
	Ring
	PAT
)

// ErrRefused reports that a call cannot run by its algorithm. Nothing was enqueued.
var ErrRefused = errors.New("the algorithm is not available")

// A Call is the arguments of a collective, each of which reads those that it has.
type Call struct {
	Dst, Src gpu.Ptr
	// Count is the elements in the smaller buffer.
	Count     int
	Type      Type
	Op        Op
	Root      int
	Stream    gpu.StreamHandle
	Algorithm Algorithm
}

// A Transfer is a message to or from a peer.
type Transfer struct {
	Data        gpu.Ptr
	Count, Peer int
	Receives    bool
}

// A Version is a release of NCCL, as major*10000 + minor*100 + patch.
type Version int

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v/10000, v/100%100, v%100) }

// Open loads $IBCHAN_LIBNCCL, or else libnccl.so.2, for the life of the process.
func Open() (*Library, error) { return open(cmp.Or(os.Getenv("IBCHAN_LIBNCCL"), "libnccl.so.2")) }

// OpenIbchan loads ibchan's C library, which has NCCL's interface. It refuses any other as an invalid argument.
func OpenIbchan(path string) (*Library, error) {
	if err := checkIbchan(path); err != nil {
		return nil, fault.New(fault.ErrInvalid, "load the C library: %w", err)
	}
	return open(path)
}
