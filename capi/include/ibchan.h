// What libibchan_nccl.so has beyond NCCL's interface: the collectives of models. See docs/models.md.
//
// A Create function is a collective call that blocks, so a thread with several ranks makes it in a group. It
// must not be called during a capture. The first on a communicator connects its ranks once more, which takes
// about one and a half times the communicator's GPU memory.
//
// The other calls enqueue kernels, and can be captured in a graph. They cannot be in a group. All ranks make
// them in the same order. Buffers are in GPU memory. Errors are reported as those of the communicator's own
// collectives are, and an object ends with its communicator at the latest.
#ifndef IBCHAN_H_
#define IBCHAN_H_

#include <stddef.h>
#include <stdint.h>

#ifndef NCCL_H_
#include <nccl.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

// Frees an object that a Create function has made, once its kernels and graphs are done with it.
ncclResult_t ibchanDestroy(void* object);

// Adds up the blocks that the process's communicators have started, and the bytes that they have sent.
ncclResult_t ibchanGetCounters(uint64_t* blocks, uint64_t* bytes);

// Allreduce, residual add and RMSNorm in one kernel.

typedef struct ibchanNorm* ibchanNorm_t;

// A token has hidden elements of bfloat16, float16 or float32, and a multiple of 16 bytes.
ncclResult_t ibchanNormCreate(ibchanNorm_t* norm, int hidden, ncclDataType_t type, ncclComm_t comm);

// Writes the sum of all ranks' src plus residual to residualOut, and its norm times weight to dst. All are
// aligned to 16 bytes. dst may be src, and residualOut may be residual.
ncclResult_t ibchanAllReduceNorm(const void* src, const void* residual, const void* weight, void* dst,
                                 void* residualOut, size_t tokens, float epsilon, ibchanNorm_t norm,
                                 cudaStream_t stream);

// Reductions that send bfloat16, and add in float32.

typedef struct ibchanMixed* ibchanMixed_t;

typedef struct {
  int stochastic;  // Otherwise values are rounded to nearest.
  uint64_t seed;
  const uint64_t* deviceSeed;  // If set, it is read as the call runs, in place of seed.
} ibchanRounding;

ncclResult_t ibchanMixedCreate(ibchanMixed_t* mixed, ncclComm_t comm);

// type is that of src, float32 or bfloat16. op is ncclSum or ncclAvg, and count the elements of dst. A null
// rounding is for bfloat16 input, and rounds nothing.
ncclResult_t ibchanMixedAllReduce(const void* src, float* dst, size_t count, ncclDataType_t type,
                                  ncclRedOp_t op, const ibchanRounding* rounding, ibchanMixed_t mixed,
                                  cudaStream_t stream);
ncclResult_t ibchanMixedReduceScatter(const void* src, float* dst, size_t count, ncclDataType_t type,
                                      ncclRedOp_t op, const ibchanRounding* rounding, ibchanMixed_t mixed,
                                      cudaStream_t stream);

// Expert dispatch and combine. Each call can be made in halves, of which the first ignores the outputs and
// the second the inputs. Objects that are between their halves at the same time need different channels.

typedef enum { ibchanSendHalf = 1, ibchanRecvHalf = 2, ibchanBothHalves = 3 } ibchanHalves_t;

typedef struct ibchanDispatcher* ibchanDispatcher_t;

typedef struct {
  int experts;  // Of all ranks. Each rank holds this over the ranks, rounded up, in a row.
  int topK, hidden;
  int maxTokens;  // That a rank gives to one call.
  int fp8;        // Dispatch delivers e4m3, with a float scale for each 128 values.
  int packed;     // Each expert's rows follow the last one's. Otherwise each has an equal share of the rows.
  int channel;
} ibchanDispatcherConfig;

ncclResult_t ibchanDispatcherCreate(ibchanDispatcher_t* dispatcher, const ibchanDispatcherConfig* config,
                                    ncclComm_t comm);

// src is bfloat16 [tokens][hidden], and experts and weights are [tokens][topK], where -1 names no expert. dst
// has room for rows tokens, scales is [rows][hidden / 128] with fp8, and counts has one for each local
// expert.
ncclResult_t ibchanDispatch(const void* src, const int32_t* experts, const float* weights, size_t tokens,
                            void* dst, float* scales, int32_t* counts, size_t rows, ibchanHalves_t halves,
                            ibchanDispatcher_t dispatcher, cudaStream_t stream);

// Answers the latest dispatch. src has the experts' results as bfloat16, and dst gets each token's weighted
// sum.
ncclResult_t ibchanCombine(const void* src, size_t rows, void* dst, size_t tokens, ibchanHalves_t halves,
                           ibchanDispatcher_t dispatcher, cudaStream_t stream);

// An all-to-all whose receivers state a capacity, and learn the counts.

typedef struct ibchanAllToAll* ibchanAllToAll_t;

ncclResult_t ibchanAllToAllCreate(ibchanAllToAll_t* allToAll, int rowBytes, int maxRows, int channel,
                                  ncclComm_t comm);

// Sends sendCounts[r] of the rows of src to rank r, and fills dst by source rank. Both counts are in GPU
// memory.
ncclResult_t ibchanAllToAllRows(const void* src, const int32_t* sendCounts, size_t srcRows, void* dst,
                                int32_t* recvCounts, size_t dstRows, ibchanHalves_t halves,
                                ibchanAllToAll_t allToAll, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif  // IBCHAN_H_
