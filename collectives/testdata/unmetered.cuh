// Put before a kernel's source, this leaves out the profiler's hooks, and all elements but float32.
#include <ibchan/ibchan.cuh>

#include "float32.cuh"

struct NoMeter {
  enum Phase { kCopying, kReducing };
  __device__ void start(const ibchan::Comm&, unsigned = 0) {}
  template <class Work>
  __device__ void time(const ibchan::Comm&, Phase, Work work) {
    work();
  }
  __device__ void end(const ibchan::Comm&, const ibchan::Fingerprint&, unsigned, unsigned, bool) {}
};

#define Meter NoMeter
