// What runs before a collective in a stream, and after it.

// Mirrors neighbourArgs in Go.
struct Args {
  // The host raises the first word to let the kernel go on. Each block counts itself in another.
  volatile unsigned* flags;
  unsigned* dst;
  const unsigned* src;
  unsigned count, first;
};

__device__ unsigned long long nanoseconds() {
  unsigned long long t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// Lets the next kernel start, and writes its input only once the host says so, or after 20 seconds.
extern "C" __global__ void produce(const Args args) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  if (threadIdx.x == 0) {
    args.flags[1 + blockIdx.x] = 1;
    for (const auto start = nanoseconds(); args.flags[0] == 0 && nanoseconds() - start < 20'000'000'000;) {
    }
  }
  __syncthreads();  // The host's word before the block's writes.
  for (unsigned i = threadIdx.x; i < args.count; i += blockDim.x) args.dst[i] = args.first + i;
}

extern "C" __global__ void consume(const Args args) {
  for (unsigned i = threadIdx.x; i < args.count; i += blockDim.x) args.dst[i] = args.src[i];
}
