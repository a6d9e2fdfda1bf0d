package cuda

// The driver layer is a set of functions and methods, each one call into C, that driver_cgo.go implements and
// driver_nocgo.go refuses. It checks nothing. These are the types that it shares with the rest of the package.

type (
	cuDevice   int32
	cuContext  uint64
	cuMemory   uint64 // physical memory, mapped or not
	cuEvent    uint64 // with what launch.h keeps of it
	cuGraph    uint64
	cuNode     uint64
	cuHolder   uint64 // tells whether a graph still exists
	cuModule   uint64
	cuFunction uint64
	hostAddr   uint64
)

// A copyStream is a private stream with a pinned bounce buffer of bounceBytes. One copy uses it at a time.
type copyStream struct {
	context cuContext
	stream  StreamHandle
	bounce  Ptr
	// isolated says that the context is not the primary one.
	isolated bool
	// legacy says that the memory to be written belongs to another context.
	legacy bool
}

// launchArgs is a Launch that has been checked.
type launchArgs struct {
	function                     cuFunction
	stream                       StreamHandle
	chain, graphChain            cuEvent
	blocks, threads, sharedBytes int
	cooperative, early, insists  bool
	// remote asks for the memory-sync domain of kernels that communicate.
	remote bool
}
