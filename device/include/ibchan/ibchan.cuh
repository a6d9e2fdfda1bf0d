// ibchan's device API: the channel protocol for CUDA thread groups, on sm_80 and later.
//
// A kernel gets its Comm, by value, from Comm.Handle in Go, and is launched with Comm.Launch. Every call
// that can wait returns false once the communicator has failed; the kernel should then return.
#pragma once

#include <ibchan/begin.cuh>
#include <ibchan/call.cuh>
#include <ibchan/channel.cuh>
#include <ibchan/meter.cuh>
#include <ibchan/multicast.cuh>
#include <ibchan/pipeline.cuh>
