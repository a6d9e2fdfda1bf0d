// Tells the host what time the GPU has.
#include <ibchan/await.cuh>

extern "C" __global__ void tell_time(ibchan::u64* to) {
  ibchan::detail::store_relaxed(to, ibchan::detail::nanoseconds());
}
