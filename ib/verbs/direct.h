// Calls for direct queue pairs. Those that return int give 0 or an errno.
#pragma once

#include "abi_direct.h"
#include "calls.h"

typedef struct {
  MLX5_REQUIRED(VERBS_POINTER)
} direct_library;

// A protection domain that has a device's keys and, if it has a thread domain, a doorbell of its own.
typedef struct {
  struct ibv_td* td;
  struct ibv_pd* pd;
} direct_domain;

static inline bool direct_supports(const direct_library* l, verbs_device d) {
  return l->mlx5dv_is_supported(d.context->device);
}

// Whether the provider makes queue pairs whose requests carry a checksum. Go's copy of the environment misses
// what a C program has set since it started.
static inline bool direct_signs_requests(void) { return getenv("MLX5_QP_SIGNATURE"); }

// Thread domains are older than mlx5dv_is_supported, so the table of a device that it accepts has them.
static inline const struct verbs_context* extended(verbs_device d) {
  return (void*)((char*)d.context - offsetof(struct verbs_context, context));
}

// On failure the domain is the device's own, and needs no freeing.
static inline int direct_alloc_domain(verbs_device d, direct_domain* domain) {
  *domain = (direct_domain){.pd = d.pd};
  errno = 0;
  struct ibv_td* td = extended(d)->alloc_td(d.context, &(struct ibv_td_init_attr){0});
  if (!td) return last_error();
  struct ibv_parent_domain_init_attr attr = {.pd = d.pd, .td = td};
  struct ibv_pd* pd = extended(d)->alloc_parent_domain(d.context, &attr);
  if (!pd) {
    int error = last_error();
    extended(d)->dealloc_td(td);
    return error;
  }
  *domain = (direct_domain){td, pd};
  return 0;
}

static inline int direct_free_domain(verbs_device d, direct_domain domain) {
  if (!domain.td) return 0;
  int error = error_of(d.library->ibv_dealloc_pd(domain.pd));
  return error ? error : error_of(extended(d)->dealloc_td(domain.td));
}

static inline int direct_create_qp(const direct_library* l, direct_domain domain, uint32_t id,
                                   struct ibv_cq* cq, uint32_t depth, uint32_t max_inline,
                                   struct ibv_qp** qp) {
  struct ibv_qp_init_attr_ex attr = {VERBS_QP_ATTRIBUTES(id, cq, depth, max_inline),
                                     .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = domain.pd};
  // Without this flag, an atomic's result arrives in its completion, for ibv_poll_cq to copy out.
  struct mlx5dv_qp_init_attr mlx5 = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                     .create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE};
  errno = 0;  // Not every failure sets errno.
  *qp = l->mlx5dv_create_qp(cq->context, &attr, &mlx5);
  return *qp ? 0 : last_error();
}

// From here on the provider leaves the completion queue's entries alone, even to destroy the queue pair.
static inline int direct_expose(const direct_library* l, struct ibv_qp* qp, struct ibv_cq* cq,
                                struct mlx5dv_qp* sends, struct mlx5dv_cq* completions) {
  // The masks are also inputs: a set bit would ask the library to fill more members.
  sends->comp_mask = completions->comp_mask = 0;
  struct mlx5dv_obj objects = {.qp = {qp, sends}, .cq = {cq, completions}};
  return error_of(l->mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
}
