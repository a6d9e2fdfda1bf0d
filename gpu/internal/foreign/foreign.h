// What foreign.go calls. The allocators use the current context.
#ifndef IBCHAN_GPU_INTERNAL_FOREIGN_H_
#define IBCHAN_GPU_INTERNAL_FOREIGN_H_

#include <stdint.h>

#include "../../../internal/cuda/cuda_types.h"

enum { SEGMENT_BYTES = 2 << 20 };

int foreign_current_device(void);
CUresult foreign_managed(CUdeviceptr* p, size_t n);
CUresult foreign_pooled(CUdeviceptr* p, size_t n);
CUresult foreign_segments(CUdeviceptr* p, int n, uint32_t mapped);
CUresult foreign_begin_capture(uintptr_t stream);
CUresult foreign_end_capture(uintptr_t stream);
CUresult foreign_follow(uintptr_t stream, uintptr_t leader);
long foreign_objects(void);
long foreign_flushes(void);
int foreign_stall(int on);
int foreign_retained(int device);

#endif  // IBCHAN_GPU_INTERNAL_FOREIGN_H_
