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

// Returns false, with the reason in why, on failure.
bool direct_load(const char* path, direct_library* l, char* why, size_t why_size);
bool direct_supports(direct_library l, verbs_device d);
// Whether the provider makes queue pairs whose requests carry a checksum.
bool direct_signs_requests(void);

// On failure the domain is the device's own, and needs no freeing.
int direct_alloc_domain(verbs_device d, direct_domain* domain);
int direct_free_domain(verbs_device d, direct_domain domain);

// The queue has no completion channel.
int direct_create_cq(verbs_device d, uint32_t id, int size, struct ibv_cq** cq);
int direct_create_qp(direct_library l, direct_domain domain, uint32_t id, struct ibv_cq* cq, uint32_t depth,
                     uint32_t max_inline, struct ibv_qp** qp);
// From here on the provider leaves the completion queue's entries alone, even to destroy the queue pair.
int direct_expose(direct_library l, struct ibv_qp* qp, struct ibv_cq* cq, struct mlx5dv_qp* sends,
                  struct mlx5dv_cq* completions);
