// The data path for goroutines. Addresses are integers, since Go holds no pointers to this memory.
#pragma once

#include <ibchan/mlx5_queue.h>

static inline void ibgda_post(ibchan_u64 lanes, struct ibchan_descriptor d, ibchan_u64 number) {
  ibchan_mlx5_post((struct ibchan_work_queue*)lanes, &d, number);
}

struct ibgda_outcome {
  ibchan_u64 value;
  ibchan_u32 failure;
};

// Takes all completions that are there. The value is the first descriptor that has not completed.
static inline struct ibgda_outcome ibgda_poll(ibchan_u64 address, ibchan_u64 posted) {
  struct ibchan_work_queue* lanes = (struct ibchan_work_queue*)address;
  struct ibgda_outcome o;
  do {
    o.value = lanes->completed;
    o.failure = ibchan_mlx5_poll(lanes, posted);
  } while (o.value != lanes->completed);
  return o;
}

// Searches a completion queue. The value is whether the last request that the record counts has succeeded.
static inline struct ibgda_outcome ibgda_search(ibchan_u64 cqes, ibchan_u32 count, ibchan_u32 record,
                                                ibchan_u32 lane) {
  const struct ibchan_work_queue q = {.cqes = cqes, .cqe_count = count};
  struct ibgda_outcome o = {0, 0};
  for (ibchan_u32 n = 0; n < count; n++) {
    const ibchan_u64 tail = ibchan_load_completion(ibchan_mlx5_tail(&q, n));
    const ibchan_u32 opcode = ibchan_cqe_any_opcode(tail);
    if (opcode == IBCHAN_CQE_SUCCESS) {
      o.value |= ((ibchan_cqe_index(tail) + 1) & 0xffff) == ibchan_swap(record);
    } else if (opcode != IBCHAN_CQE_INVALID && (o.failure == 0 || (o.failure & 0xff) == IBCHAN_CQE_FLUSHED)) {
      o.failure = ibchan_mlx5_failure(&q, n, lane);
    }
  }
  return o;
}
