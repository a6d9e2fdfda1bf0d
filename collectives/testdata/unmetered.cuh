// Put before a kernel's source, this leaves out the profiler's hooks, and all elements but float32.
#include <ibchan/ibchan.cuh>

#include "float32.cuh"

struct NoMeter {
  enum Phase { kCopying, kReducing };
  __device__ void start(const ibchan::Comm&, unsigned = 0) {}
  __device__ void reset(const ibchan::Comm&, unsigned) {}
  __device__ void start_clock(const ibchan::Comm&) {}
  __device__ void take_number(const ibchan::Comm&) {}
  template <class Work>
  __device__ void time(const ibchan::Comm&, Phase, Work work) {
    work();
  }
  __device__ void record_call(const ibchan::Comm&, const ibchan::Fingerprint&, unsigned) {}
  __device__ void stop(const ibchan::Comm&, unsigned, bool) {}
  struct Laps {
    template <class Work>
    __device__ void time(Phase, Work work) {
      work();
    }
    __device__ void add_to(const ibchan::Comm&, NoMeter&) {}
  };
  __device__ void end(const ibchan::Comm&, const ibchan::Fingerprint&, unsigned, unsigned, bool) {}
};

#define Meter NoMeter
