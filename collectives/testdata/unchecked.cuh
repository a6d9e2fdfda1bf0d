// Put before a kernel's source, this leaves out the comparison of calls, and all elements but float32.
#include <ibchan/ibchan.cuh>

#include "float32.cuh"

namespace ibchan::detail {

template <bool = false>
struct NoComparison {
  __device__ NoComparison(const Comm&, const Fingerprint&) {}
  __device__ ibchan_log_entry begin() const { return {}; }

  template <class Peer>
  __device__ bool announce(u32, Peer) const {
    return true;
  }

  template <class Peer>
  __device__ bool verify(u32, Peer) const {
    return true;
  }
};

}  // namespace ibchan::detail

#define agree(...) true
#define agree_mapped(...) true
#define Comparison NoComparison
