// Package collectives runs collectives, and plans of your own, on a communicator in host or
// GPU memory. Its calls have rings of their own, apart from the user's channels.
//
// Every rank makes the same calls in the same order, one at a time. Ranks whose
// calls differ get [ibchan.ErrMismatch]. On host memory a call returns with the
// result. On GPU memory it returns once its kernel is enqueued, and the
// communicator's Wait and Err report how that went. [Group] says when buffers may be reused.
//
// A bad argument is [ibchan.ErrInvalid], and the call may be made again. An error once a
// call is under way, such as a context that ends, fails the communicator on all ranks.
//
// A call is in place if its buffers overlap as it says. They may overlap in no
// other way. A buffer that only the root has is ignored on other ranks.
//
// # How a call runs
//
// A table chooses an algorithm, which is a plan of package plan. An executor runs the plan a slot at a time: on
// the caller's goroutine for host memory, and with one block for each channel on a GPU. Some plans have a
// specialised kernel, which gives the same bits.
//
// Each call, even an empty one, sends a fingerprint on a channel of its own. If all ranks map each other, it
// goes to all of them. Otherwise it goes only where the call's data does, so that it costs no round trip and no
// link. A rank that only sends can then end up to 32 calls ahead of its receivers, and learns of a mismatch
// within a second.
package collectives
