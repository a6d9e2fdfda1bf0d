// ibchan's device API: the channel protocol for CUDA thread groups, in C++17, on sm_80 and later.
//
// A kernel gets its Comm, by value, from Comm.Handle in Go, and is launched with Comm.Launch. Every call
// that can wait returns false or null once the communicator has failed; the kernel should then return.
// Buffers are in global memory and stay the caller's. No call allocates.
//
// A source that includes this header, and uses only what is promised, compiles with every later release.
// Promised, and all used in device/testdata/promised.cu, are:
//   - the public names of namespace ibchan, outside ibchan::detail;
//   - the fields of Comm and Window that types.cuh names;
//   - the macro IBCHAN_DEVICE_VERSION, though not its value: see version.h.
// All else may change in any release:
//   - ibchan::detail, the other headers' file names, and which of them declares what;
//   - layout.h and mlx5_*.h, and every other name that begins with ibchan_ or IBCHAN_;
//   - the other fields of Comm and Window, those of Fingerprint, and the sizes of types.
// Namespace ibchan may gain names, so add none to it, and prefer `using ibchan::Group` to `using namespace`.
#pragma once

#include <ibchan/abort.cuh>
#include <ibchan/call.cuh>
#include <ibchan/channel.cuh>
#include <ibchan/copy.cuh>
#include <ibchan/enter.cuh>
#include <ibchan/group.cuh>
#include <ibchan/mapped.cuh>
#include <ibchan/meter.cuh>
#include <ibchan/multicast.cuh>
#include <ibchan/packets.cuh>
#include <ibchan/pipeline.cuh>
#include <ibchan/shared_sender.cuh>
#include <ibchan/stepper.cuh>
#include <ibchan/types.cuh>
