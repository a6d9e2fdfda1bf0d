// The entry points of the CUDA driver that this package uses, as X(name, symbol suffix, parameters).
// Each returns a CUresult. abi_test.go compares the symbols and signatures with cuda.h.
#ifndef IBCHAN_CUDA_CALLS_H_
#define IBCHAN_CUDA_CALLS_H_

// clang-format off
#define CUDA_CALLS(X) \
  X(cuCtxDestroy, _v2, (CUcontext)) \
  X(cuCtxGetStreamPriorityRange, , (int*, int*)) \
  X(cuCtxPopCurrent, _v2, (CUcontext*)) \
  X(cuCtxPushCurrent, _v2, (CUcontext)) \
  X(cuCtxSetLimit, , (CUlimit, size_t)) \
  X(cuDeviceCanAccessPeer, , (int*, CUdevice, CUdevice)) \
  X(cuDeviceGet, , (CUdevice*, int)) \
  X(cuDeviceGetAttribute, , (int*, CUdevice_attribute, CUdevice)) \
  X(cuDeviceGetCount, , (int*)) \
  X(cuDeviceGetName, , (char*, int, CUdevice)) \
  X(cuDeviceGetP2PAttribute, , (int*, CUdevice_P2PAttribute, CUdevice, CUdevice)) \
  X(cuDeviceGetUuid, _v2, (CUuuid*, CUdevice)) \
  X(cuDevicePrimaryCtxRelease, _v2, (CUdevice)) \
  X(cuDevicePrimaryCtxRetain, , (CUcontext*, CUdevice)) \
  X(cuEventCreate, , (CUevent*, unsigned)) \
  X(cuEventDestroy, _v2, (CUevent)) \
  X(cuEventQuery, , (CUevent)) \
  X(cuEventRecord, , (CUevent, CUstream)) \
  X(cuFlushGPUDirectRDMAWrites, , (CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope)) \
  X(cuFuncGetAttribute, , (int*, CUfunction_attribute, CUfunction)) \
  X(cuFuncSetAttribute, , (CUfunction, CUfunction_attribute, int)) \
  X(cuGetErrorName, , (CUresult, const char**)) \
  X(cuGetErrorString, , (CUresult, const char**)) \
  X(cuGraphAddEventRecordNode, , (CUgraphNode*, CUgraph, const CUgraphNode*, size_t, CUevent)) \
  X(cuGraphAddEventWaitNode, , (CUgraphNode*, CUgraph, const CUgraphNode*, size_t, CUevent)) \
  X(cuGraphAddMemcpyNode, , (CUgraphNode*, CUgraph, const CUgraphNode*, size_t, const CUDA_MEMCPY3D*, CUcontext)) \
  X(cuGraphCreate, , (CUgraph*, unsigned)) \
  X(cuGraphDestroy, , (CUgraph)) \
  X(cuGraphExecDestroy, , (CUgraphExec)) \
  X(cuGraphInstantiate, WithFlags, (CUgraphExec*, CUgraph, unsigned long long)) \
  X(cuGraphLaunch, , (CUgraphExec, CUstream)) \
  X(cuGraphRetainUserObject, , (CUgraph, CUuserObject, unsigned, unsigned)) \
  X(cuGraphUpload, , (CUgraphExec, CUstream)) \
  X(cuInit, , (unsigned)) \
  X(cuIpcCloseMemHandle, , (CUdeviceptr)) \
  X(cuIpcGetMemHandle, , (CUipcMemHandle*, CUdeviceptr)) \
  X(cuIpcOpenMemHandle, _v2, (CUdeviceptr*, CUipcMemHandle, unsigned)) \
  X(cuLaunchKernelEx, , (const CUlaunchConfig*, CUfunction, void**, void**)) \
  X(cuMemAddressFree, , (CUdeviceptr, size_t)) \
  X(cuMemAddressReserve, , (CUdeviceptr*, size_t, size_t, CUdeviceptr, unsigned long long)) \
  X(cuMemAlloc, _v2, (CUdeviceptr*, size_t)) \
  X(cuMemCreate, , (CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long)) \
  X(cuMemExportToShareableHandle, , (void*, CUmemGenericAllocationHandle, CUmemAllocationHandleType, \
                                     unsigned long long)) \
  X(cuMemFree, _v2, (CUdeviceptr)) \
  X(cuMemFreeHost, , (void*)) \
  X(cuMemGetAddressRange, _v2, (CUdeviceptr*, size_t*, CUdeviceptr)) \
  X(cuMemGetAllocationGranularity, , (size_t*, const CUmemAllocationProp*, CUmemAllocationGranularity_flags)) \
  X(cuMemGetHandleForAddressRange, , (void*, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long)) \
  X(cuMemGetInfo, _v2, (size_t*, size_t*)) \
  X(cuMemHostAlloc, , (void**, size_t, unsigned)) \
  X(cuMemHostGetDevicePointer, _v2, (CUdeviceptr*, void*, unsigned)) \
  X(cuMemHostRegister, _v2, (void*, size_t, unsigned)) \
  X(cuMemHostUnregister, , (void*)) \
  X(cuMemImportFromShareableHandle, , (CUmemGenericAllocationHandle*, void*, CUmemAllocationHandleType)) \
  X(cuMemMap, , (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)) \
  X(cuMemRelease, , (CUmemGenericAllocationHandle)) \
  X(cuMemRetainAllocationHandle, , (CUmemGenericAllocationHandle*, void*)) \
  X(cuMemSetAccess, , (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t)) \
  X(cuMemUnmap, , (CUdeviceptr, size_t)) \
  X(cuMemcpy2DAsync, _v2, (const CUDA_MEMCPY2D*, CUstream)) \
  X(cuMemcpyDtoDAsync, _v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
  X(cuMemcpyDtoHAsync, _v2, (void*, CUdeviceptr, size_t, CUstream)) \
  X(cuMemcpyHtoDAsync, _v2, (CUdeviceptr, const void*, size_t, CUstream)) \
  X(cuMemsetD8Async, , (CUdeviceptr, unsigned char, size_t, CUstream)) \
  X(cuModuleGetFunction, , (CUfunction*, CUmodule, const char*)) \
  X(cuModuleGetGlobal, _v2, (CUdeviceptr*, size_t*, CUmodule, const char*)) \
  X(cuModuleLoadDataEx, , (CUmodule*, const void*, unsigned, CUjit_option*, void**)) \
  X(cuMulticastAddDevice, , (CUmemGenericAllocationHandle, CUdevice)) \
  X(cuMulticastBindMem, , (CUmemGenericAllocationHandle, size_t, CUmemGenericAllocationHandle, size_t, size_t, \
                           unsigned long long)) \
  X(cuMulticastCreate, , (CUmemGenericAllocationHandle*, const CUmulticastObjectProp*)) \
  X(cuMulticastGetGranularity, , (size_t*, const CUmulticastObjectProp*, CUmulticastGranularity_flags)) \
  X(cuMulticastUnbind, , (CUmemGenericAllocationHandle, CUdevice, size_t, size_t)) \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, , (int*, CUfunction, int, size_t)) \
  X(cuPointerGetAttribute, , (void*, CUpointer_attribute, CUdeviceptr)) \
  X(cuPointerGetAttributes, , (unsigned, CUpointer_attribute*, void**, CUdeviceptr)) \
  X(cuStreamBeginCapture, _v2, (CUstream, CUstreamCaptureMode)) \
  X(cuStreamCreateWithPriority, , (CUstream*, unsigned, int)) \
  X(cuStreamDestroy, _v2, (CUstream)) \
  X(cuStreamEndCapture, , (CUstream, CUgraph*)) \
  X(cuStreamGetId, , (CUstream, unsigned long long*)) \
  X(cuStreamIsCapturing, , (CUstream, CUstreamCaptureStatus*)) \
  X(cuStreamQuery, , (CUstream)) \
  X(cuStreamSynchronize, , (CUstream)) \
  X(cuStreamWaitEvent, , (CUstream, CUevent, unsigned)) \
  X(cuThreadExchangeStreamCaptureMode, , (CUstreamCaptureMode*)) \
  X(cuUserObjectCreate, , (CUuserObject*, void*, void (*)(void*), unsigned, unsigned)) \
  X(cuUserObjectRelease, , (CUuserObject, unsigned))

// The calls that a driver may lack. Those of functions came with CUDA 12.4, and those of graphs with 12.3.
// CUDA 13 has replaced this version of cuCtxCreate in its header, though not in its driver.
#define CUDA_LATER_CALLS(X) \
  X(cuCtxCreate, _v2, (CUcontext*, unsigned, CUdevice)) \
  X(cuFuncGetParamInfo, , (CUfunction, size_t, size_t*, size_t*)) \
  X(cuFuncLoad, , (CUfunction)) \
  X(cuGraphAddDependencies, _v2, (CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, size_t)) \
  X(cuGraphRemoveDependencies, _v2, (CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, \
                                     size_t)) \
  X(cuStreamGetCaptureInfo, _v3, (CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, \
                                  const CUgraphEdgeData**, size_t*))

// The calls that are made only if it lacks some.
#define CUDA_FALLBACK_CALLS(X) \
  X(cuDriverGetVersion, , (int*)) \
  X(cuGraphAddDependencies, , (CUgraph, const CUgraphNode*, const CUgraphNode*, size_t)) \
  X(cuGraphRemoveDependencies, , (CUgraph, const CUgraphNode*, const CUgraphNode*, size_t)) \
  X(cuStreamGetCaptureInfo, _v2, (CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, \
                                  size_t*))
// clang-format on

#endif  // IBCHAN_CUDA_CALLS_H_
