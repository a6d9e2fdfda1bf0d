// Barriers in shared memory at which one warp arrives and another waits.
#pragma once

#include <ibchan/types.cuh>

namespace ibchan::detail {

// What a warp did before it arrived is visible to the warps that then pass wait.
class Barrier {
 public:
  __device__ void init(u32 warps) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(warps) : "memory");
  }

  __device__ void destroy() { asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive() {
    __syncwarp();  // Every lane's accesses before lane 0 speaks for them.
    if (lane_id() == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the barrier's use number `phase`, counted from zero, to end.
  __device__ void wait(u32 phase) {
    u32 done;
    do {
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
          : "=r"(done)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    } while (done == 0);
  }

 private:
  __device__ u32 address() { return __cvta_generic_to_shared(&state_); }

  u64 state_;
};

// The barriers by which a waiter, some workers and a poster pass on one stage of a pipeline. Each puts what
// it says before what its waiters do next.
struct StageBarriers {
  Barrier cleared;  // The waiter has the slots, and all else that the work needs.
  Barrier worked;   // The workers are done.
  Barrier retired;  // The poster is done with the stage.

  __device__ void init(u32 workers) {
    cleared.init(1);
    worked.init(workers);
    retired.init(1);
  }

  __device__ void destroy() {
    cleared.destroy();
    worked.destroy();
    retired.destroy();
  }
};

}  // namespace ibchan::detail
