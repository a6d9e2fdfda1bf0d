// Package ibchan connects the ranks of a job, on hosts or GPUs, by fixed
// channels.
//
// [Connect] joins one rank to the others, and [Local] makes several in one
// process. Each gets a [Comm], which chooses a path to every peer: nvl, where a
// rank stores straight into the peer's mapped memory; ibgda, where it posts to a
// NIC itself; or ibrc, where proxy goroutines post for it. Package
// [github.com/ibchan/ibchan/collectives] runs collectives on a Comm. To write
// your own, see package [github.com/ibchan/ibchan/channel] for goroutines and
// package [github.com/ibchan/ibchan/device] for kernels.
//
// No call waits for ever. The first error on any rank fails the communicator on
// every rank, and all later calls return it. An argument that is refused, with
// [ErrInvalid], is the exception: it harms nothing.
package ibchan
