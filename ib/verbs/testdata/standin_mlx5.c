// A libmlx5 for the device of standin.c. All queue pairs have the same rings, whose bytes say what they are.
#include <dlfcn.h>

#include "standin.h"

MLX5_REQUIRED(DECLARE)

enum { MAX_DEPTH = 256 };
static char wqes[4 * MAX_DEPTH * 64], cqes[2 * MAX_DEPTH * 128];
static _Alignas(8) char qp_record[] = "recvsend", cq_record[] = "readarms", doorbell[] = "doorbell and more";
static uint32_t depth;  // of the last queue pair

__attribute__((constructor)) static void announce(void) { LOG("mlx5 loaded"); }

bool mlx5dv_is_supported(struct ibv_device* device) {
  LOG("mlx5 supports %s?", (const char*)device);
  return !quirk("foreign");
}

struct ibv_qp* mlx5dv_create_qp(struct ibv_context* c, struct ibv_qp_init_attr_ex* a,
                                struct mlx5dv_qp_init_attr* mlx5) {
  LOG("mlx5 qp in %s mask=%#x type=%u depth=%u entries=%u inline=%u signal-all=%d mlx5-mask=%#lx flags=%#x",
      a->pd->name, a->comp_mask, a->qp_type, a->cap.max_send_wr, a->cap.max_send_sge, a->cap.max_inline_data,
      a->sq_sig_all, mlx5->comp_mask, mlx5->create_flags);
  if (quirk("no-errno")) return NULL;
  depth = a->cap.max_send_wr;
  REFUSE(depth > MAX_DEPTH || a->send_cq != a->recv_cq || a->send_cq->context != c, EINVAL);
  void* verbs = dlopen(getenv("IBCHAN_LIBIBVERBS"), RTLD_NOW | RTLD_NOLOAD);
  struct ibv_qp* (*create)(struct ibv_pd*, void*) = dlsym(verbs, "ibv_create_qp");
  return create(a->pd, a);
}

static uint32_t power_of_two(uint32_t least) {
  uint32_t n = 1;
  while (n < least) n *= 2;
  return n;
}

// The sizes are rounded as the real provider's are.
int mlx5dv_init_obj(struct mlx5dv_obj* o, uint64_t types) {
  LOG("mlx5 expose types=%#lx qp=%u mask=%#lx own-cq=%d", types, o->qp.in->qp_num, o->qp.out->comp_mask,
      o->cq.in->cq_context == o->qp.in->qp_context);
  if (quirk("bad-expose")) return EOPNOTSUPP;
  *o->qp.out = (struct mlx5dv_qp){
      .dbrec = (uint32_t*)qp_record,
      .sq = {memset(wqes, 'w', sizeof wqes), quirk("odd-queue") ? 3 * depth : power_of_two(4 * depth),
             quirk("half-blocks") ? 32 : 64},
      .bf = {doorbell, quirk("no-blueflame") ? 0 : 256}};
  *o->cq.out = (struct mlx5dv_cq){.buf = memset(cqes, 'c', sizeof cqes),
                                  .dbrec = (uint32_t*)cq_record,
                                  .cqe_cnt = quirk("short-queue") ? 1 : power_of_two(depth + 1),
                                  .cqe_size = atoi(getenv("MLX5_CQE_SIZE") ?: "64")};
  return 0;
}
