//go:build !cgo

package nccl

import (
	"errors"

	"github.com/ibchan/ibchan/gpu"
)

var errNoCgo = errors.New("load NCCL: this program was built without cgo (build it with CGO_ENABLED=1)")

// A Library is a loaded NCCL. There is none without cgo.
type Library struct{ Version Version }

// A Comm is one rank's communicator. There is none without cgo.
type Comm struct{}

func open(string) (*Library, error)                             { return nil, errNoCgo }
func checkIbchan(string) error                                  { return errNoCgo }
func (*Library) NewID() (ID, error)                             { return ID{}, errNoCgo }
func (*Library) Connect(ID, int, int, int) (*Comm, error)       { return nil, errNoCgo }
func (*Library) ConnectUpTo(ID, int, int, int) (*Comm, error)   { return nil, errNoCgo }
func (*Library) Alloc(int) (gpu.Ptr, error)                     { return 0, errNoCgo }
func (*Library) Free(gpu.Ptr) error                             { return errNoCgo }
func (*Comm) Run(Collective, Call) error                        { return errNoCgo }
func (*Comm) Group(func(*Comm) error) error                     { return errNoCgo }
func (*Comm) SendRecv([]Transfer, Type, gpu.StreamHandle) error { return errNoCgo }
func (*Comm) Register(gpu.Ptr, int) (bool, error)               { return false, errNoCgo }
func (*Comm) Err() error                                        { return errNoCgo }
func (*Comm) Close() error                                      { return errNoCgo }
func (*Comm) Abort() error                                      { return errNoCgo }
