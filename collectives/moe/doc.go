// Package moe moves tokens to the ranks that hold their experts, and the experts' results back, for
// mixture-of-experts layers. The routing stays in the communicator's memory, so on a GPU no call waits
// for the host, and each replay of a graph may route differently.
//
// A [Dispatcher] does dispatch and combine. An [AllToAll] is the exchange beneath it: senders say
// how many rows go to each rank, and receivers state a capacity and learn the counts.
//
// # Calls
//
// All ranks make the same calls in the same order, one at a time, or the communicator fails with
// [ibchan.ErrMismatch]. On host memory a call has ended when it returns. On GPU memory it enqueues
// kernels, and has ended when they have.
//
// Each call also comes in halves, a send and a receive, so that the caller can compute while the
// network works. The built-in collectives may run between the two. Nothing else may use the signals of
// the configured channel there.
//
// # Errors
//
// A buffer of the wrong type or size is refused with [ibchan.ErrInvalid], which harms nothing. Other mistakes
// show only as the call runs: an index or a count out of range, more rows than the receiver has room
// for, or a combine whose buffers are not of its dispatch's sizes. Those fail the communicator with
// [ibchan.ErrAborted] and the cause, before the rank that finds them has written any output.
package moe
