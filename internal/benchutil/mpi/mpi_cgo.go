package mpi

// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/ibchan/ibchan/internal/dl"
)

// A Library is a loaded Open MPI. One goroutine at a time may call it.
type Library struct {
	// Version is like "Open MPI v4.1.4".
	Version    string
	library    dl.Library
	calls      *C.mpi_library
	rank, size C.int
}

func open(path string) (*Library, error) {
	library, calls, err := dl.Load[C.mpi_library](path, dl.Global) // Its plug-ins look for its symbols.
	if err != nil {
		return nil, fmt.Errorf("load Open MPI: %w (set IBCHAN_LIBMPI to the path of libmpi.so.40)", err)
	}
	l := &Library{library: library, calls: calls}
	var text [2 * C.MPI_ABI_TEXT_BYTES]C.char
	if err := l.check("MPI_Get_library_version", C.mpi_version(l.calls, &text[0])); err != nil {
		return nil, err
	}
	l.Version, _, _ = strings.Cut(C.GoString(&text[0]), ",")
	return l, nil
}

func (l *Library) check(what string, result C.int) error {
	if result == C.MPI_ABI_SUCCESS {
		return nil
	}
	var text [C.MPI_ABI_TEXT_BYTES]C.char
	C.mpi_error_string(l.calls, result, &text[0])
	return fmt.Errorf("%s: %s (%d)", what, C.GoString(&text[0]), result)
}

// started guards against a second MPI_Init, at which Open MPI ends the process.
var started atomic.Bool

// Init joins the job that mpirun started, and returns this process's rank and the job's size.
func (l *Library) Init() (rank, size int, err error) {
	if started.Swap(true) {
		return 0, 0, errors.New("MPI can start only once in a process")
	}
	var threading C.int
	if err := l.check("MPI_Init_thread", C.mpi_init(l.calls, &threading, &l.rank, &l.size)); err != nil {
		return 0, 0, err
	}
	if threading < C.MPI_ABI_THREAD_SERIALIZED {
		return 0, 0, fmt.Errorf("%s was built to be called from one thread only", l.Version)
	}
	return int(l.rank), int(l.size), nil
}

// Finalize leaves the job, together with the other ranks.
func (l *Library) Finalize() error { return l.check("MPI_Finalize", C.mpi_finalize(l.calls)) }

// Run makes the calls of s. Count, and the sum of a list of counts, must fit 31 bits.
func (l *Library) Run(s Series) error {
	series := C.mpi_series{
		collective: C.mpi_collective(s.Collective), calls: C.size_t(s.Calls), places: C.size_t(s.Places),
		dst_bytes: C.size_t(len(s.Dst) / s.Places), src_bytes: C.size_t(len(s.Src) / s.Places),
		count: C.int(s.Count), root: C.int(s.Root), rank: l.rank, size: l.size,
		// An unknown symbol is nil, which MPI then refuses.
		_type: C.mpi_handle(l.library.Symbol(string(s.Type))), op: C.mpi_handle(l.library.Symbol(string(s.Op))),
	}
	return l.check("MPI", C.mpi_run(l.calls, &series, first(s.Dst), first(s.Src), withOffsets(s.SendCounts), withOffsets(s.RecvCounts)))
}

// withOffsets returns the counts of blocks that lie end to end, followed by their offsets.
func withOffsets(counts []int) *C.int {
	all, offset := make([]C.int, 2*len(counts)), 0
	for i, n := range counts {
		all[i], all[len(counts)+i] = C.int(n), C.int(offset)
		offset += n
	}
	return unsafe.SliceData(all)
}

func first(b []byte) *C.char { return (*C.char)(unsafe.Pointer(unsafe.SliceData(b))) }
