// The functions of ibchan.h.
#include <stdlib.h>

#include "shim.h"

// These stand in for nccl.h, so that the compiler checks each function against its declaration.
#define NCCL_H_
typedef ibchan_result ncclResult_t;
typedef ibchan_handle* ncclComm_t;
typedef int ncclDataType_t, ncclRedOp_t;
typedef void* cudaStream_t;
#include "../include/ibchan.h"

#define AT(pointer) (uintptr_t)(pointer)

static ibchan_result create(void* place, ibchan_handle* comm, ibchan_object_config config) {
  const ibchan_request request = {KIND_CREATE_OBJECT, .comm = comm, .window = place,
                                  .config = malloc(sizeof config)};
  if (!request.config) return spoil_group(fail(RESULT_SYSTEM_ERROR, "out of memory"));
  *request.config = config;
  return issue(request);
}

// The body of a function that makes an object. The fields of its config follow.
#define CREATE(place, ...)                            \
  REQUIRE(place, "the place for the object is null"); \
  *place = NULL;                                      \
  REQUIRE_COMM(comm);                                 \
  return create(place, comm, (ibchan_object_config){__VA_ARGS__})

// The body of a function that calls an object. In a group it would run ahead of the group's earlier calls.
#define CALL(target, ...)                                        \
  REQUIRE(!in_group(), "it cannot be called in a group");        \
  ibchan_object_call call = {__VA_ARGS__, .object = AT(target)}; \
  return submit(&(ibchan_request){KIND_CALL_OBJECT, .stream = AT(stream), .call = &call}, 1)

#define BOTH .src = AT(src), .dst = AT(dst)

EXPORT ncclResult_t ibchanDestroy(void* object) {
  return object ? submit(&(ibchan_request){KIND_DESTROY_OBJECT, .src = AT(object)}, 1) : RESULT_SUCCESS;
}

EXPORT ncclResult_t ibchanNormCreate(ibchanNorm_t* norm, int hidden, ncclDataType_t type, ncclComm_t comm) {
  CREATE(norm, .kind = OBJECT_NORM, .hidden = hidden, .type = type);
}

EXPORT ncclResult_t ibchanAllReduceNorm(const void* src, const void* residual, const void* weight, void* dst,
                                        void* residualOut, size_t tokens, float epsilon, ibchanNorm_t norm,
                                        cudaStream_t stream) {
  CALL(norm, FUNCTION_NORM, BOTH, .src_rows = tokens, .residual = AT(residual),
       .residual_out = AT(residualOut), .weights = AT(weight), .epsilon = epsilon);
}

EXPORT ncclResult_t ibchanMixedCreate(ibchanMixed_t* mixed, ncclComm_t comm) {
  CREATE(mixed, .kind = OBJECT_MIXED);
}

#define MIXED(function)                                                                              \
  const ibchanRounding r = rounding ? *rounding : (ibchanRounding){0};                               \
  CALL(mixed, function, BOTH, .dst_rows = count, .type = type, .op = op, .rounds = rounding != NULL, \
       .stochastic = r.stochastic, .seed = r.seed, .seed_at = AT(r.deviceSeed))

EXPORT ncclResult_t ibchanMixedAllReduce(const void* src, float* dst, size_t count, ncclDataType_t type,
                                         ncclRedOp_t op, const ibchanRounding* rounding, ibchanMixed_t mixed,
                                         cudaStream_t stream) {
  MIXED(FUNCTION_MIXED_ALL_REDUCE);
}

EXPORT ncclResult_t ibchanMixedReduceScatter(const void* src, float* dst, size_t count, ncclDataType_t type,
                                             ncclRedOp_t op, const ibchanRounding* rounding,
                                             ibchanMixed_t mixed, cudaStream_t stream) {
  MIXED(FUNCTION_MIXED_REDUCE_SCATTER);
}

EXPORT ncclResult_t ibchanDispatcherCreate(ibchanDispatcher_t* dispatcher,
                                           const ibchanDispatcherConfig* config, ncclComm_t comm) {
  REQUIRE(config, "the config is null");
  CREATE(dispatcher, .kind = OBJECT_DISPATCHER, .experts = config->experts, .top_k = config->topK,
         .hidden = config->hidden, .max_rows = config->maxTokens, .fp8 = config->fp8,
         .packed = config->packed, .channel = config->channel);
}

#define REQUIRE_HALVES() \
  REQUIRE(halves >= ibchanSendHalf && halves <= ibchanBothHalves, "halves must be an ibchanHalves_t")
#define HALVES .sends = halves & ibchanSendHalf, .receives = halves & ibchanRecvHalf

EXPORT ncclResult_t ibchanDispatch(const void* src, const int32_t* experts, const float* weights,
                                   size_t tokens, void* dst, float* scales, int32_t* counts, size_t rows,
                                   ibchanHalves_t halves, ibchanDispatcher_t dispatcher,
                                   cudaStream_t stream) {
  REQUIRE_HALVES();
  CALL(dispatcher, FUNCTION_DISPATCH, BOTH, HALVES, .src_rows = tokens, .dst_rows = rows,
       .routes = AT(experts), .weights = AT(weights), .scales = AT(scales), .counts = AT(counts));
}

EXPORT ncclResult_t ibchanCombine(const void* src, size_t rows, void* dst, size_t tokens,
                                  ibchanHalves_t halves, ibchanDispatcher_t dispatcher, cudaStream_t stream) {
  REQUIRE_HALVES();
  CALL(dispatcher, FUNCTION_COMBINE, BOTH, HALVES, .src_rows = rows, .dst_rows = tokens);
}

EXPORT ncclResult_t ibchanAllToAllCreate(ibchanAllToAll_t* allToAll, int rowBytes, int maxRows, int channel,
                                         ncclComm_t comm) {
  CREATE(allToAll, .kind = OBJECT_ALL_TO_ALL, .hidden = rowBytes, .max_rows = maxRows, .channel = channel);
}

EXPORT ncclResult_t ibchanAllToAllRows(const void* src, const int32_t* sendCounts, size_t srcRows, void* dst,
                                       int32_t* recvCounts, size_t dstRows, ibchanHalves_t halves,
                                       ibchanAllToAll_t allToAll, cudaStream_t stream) {
  REQUIRE_HALVES();
  CALL(allToAll, FUNCTION_ALL_TO_ALL, BOTH, HALVES, .src_rows = srcRows, .dst_rows = dstRows,
       .routes = AT(sendCounts), .counts = AT(recvCounts));
}
