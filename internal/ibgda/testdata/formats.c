// Prints what mlx5_wqe.h and rdma-core make of the same random inputs, a line each: name, ours, theirs.
#include <ibchan/mlx5_wqe.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef union {
  uint8_t bytes[MLX5_SEND_WQE_BB];
  struct {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    union {
      struct mlx5_wqe_data_seg data;
      struct {
        struct mlx5_wqe_inl_data_seg header;
        uint8_t payload[];
      } inlined;
      struct {
        struct mlx5_wqe_atomic_seg operands;
        struct mlx5_wqe_data_seg sink;
      } atomic;
    };
  };
} block;

static void draw(void* p, size_t n) {
  for (size_t i = 0; i < n; i++) ((uint8_t*)p)[i] = random();
}

static void hex(const void* p, size_t n) {
  putchar(' ');
  for (size_t i = 0; i < n; i++) printf("%02x", ((const uint8_t*)p)[i]);
}

static void show(const char* name, const void* ours, const void* theirs, size_t n) {
  fputs(name, stdout);
  hex(ours, n);
  hex(theirs, n);
  putchar('\n');
}

static void show_number(const char* name, uint64_t ours, uint64_t theirs) { show(name, &ours, &theirs, 8); }

typedef struct {
  uint64_t remote, local, compare, swap;
  uint32_t index, queue_pair, signalled, remote_key, local_key, length;
  uint8_t payload[MLX5_SEND_WQE_BB];
} inputs;

// Starts a request whose segments end at `end`.
static block begin(const inputs* in, uint8_t opcode, size_t end) {
  block b;
  memset(&b, 0, sizeof b);
  mlx5dv_set_ctrl_seg(&b.control, in->index, opcode, 0, in->queue_pair,
                      in->signalled ? MLX5_WQE_CTRL_CQ_UPDATE : 0, (end + 15) / 16, 0, 0);
  if (opcode != MLX5_OPCODE_NOP) {
    b.remote = (struct mlx5_wqe_raddr_seg){.raddr = htobe64(in->remote), .rkey = htobe32(in->remote_key)};
  }
  return b;
}

// libmlx5 rings with the first 8 bytes of the last request, and records the index that follows it.
static void show_request(const char* name, const inputs* in, struct ibchan_wqe ours, const block* theirs) {
  const ibchan_u64 doorbell = ibchan_wqe_doorbell(&ours);
  show(name, &ours, theirs, MLX5_SEND_WQE_BB);
  show("doorbell", &doorbell, &theirs->control, sizeof(__be64));
  show_number("record", ibchan_wqe_record(doorbell), htobe32((in->index + 1) & 0xffff));
}

static void requests(int round) {
  static const uint32_t edges[] = {0, 0xfffe, 0xffff, 0x10000, 0xffffff, 0x1000000, 0xffffffff};
  inputs in;
  draw(&in, sizeof in);
  in.queue_pair &= 0xffffff;
  in.signalled &= 1;
  in.length = 1 + in.length % 0x7fffffff;
  if (round % 10 == 0) in.index = edges[round / 10 % (sizeof edges / sizeof *edges)];
  const struct ibchan_wqe_control c = {in.index, in.queue_pair, in.signalled ? IBCHAN_WQE_WANTS_CQE : 0};

  block b = begin(&in, MLX5_OPCODE_NOP, sizeof b.control);
  show_request("nop", &in, ibchan_wqe_nop(c), &b);

  b = begin(&in, MLX5_OPCODE_RDMA_WRITE, offsetof(block, data) + sizeof b.data);
  mlx5dv_set_data_seg(&b.data, in.length, in.local_key, in.local);
  show_request("write", &in, ibchan_wqe_write(c, in.remote, in.remote_key, in.local, in.local_key, in.length),
               &b);

  b = begin(&in, MLX5_OPCODE_ATOMIC_CS, offsetof(block, atomic) + sizeof b.atomic);
  b.atomic.operands.swap_add = htobe64(in.swap);
  b.atomic.operands.compare = htobe64(in.compare);
  mlx5dv_set_data_seg(&b.atomic.sink, sizeof(uint64_t), in.local_key, in.local);
  show_request(
      "compare-swap", &in,
      ibchan_wqe_compare_swap(c, in.remote, in.remote_key, in.compare, in.swap, in.local, in.local_key), &b);

  const uint32_t at = offsetof(block, inlined.payload), bytes = 1 + round % (MLX5_SEND_WQE_BB - at);
  char name[32];
  snprintf(name, sizeof name, "inline-%u", bytes);
  b = begin(&in, MLX5_OPCODE_RDMA_WRITE, at + bytes);
  b.inlined.header.byte_count = htobe32(bytes | MLX5_INLINE_SEG);
  memcpy(b.bytes + at, in.payload, bytes);
  show_request(name, &in, ibchan_wqe_write_inline(c, in.remote, in.remote_key, in.payload, bytes), &b);
}

static void completion(void) {
  union {
    struct mlx5_cqe64 plain;
    struct mlx5_err_cqe error;
    ibchan_u64 words[IBCHAN_CQE_BYTES / 8];
  } cqe;
  uint64_t n;
  draw(&cqe, sizeof cqe);
  draw(&n, sizeof n);
  const ibchan_u64 tail = cqe.words[IBCHAN_CQE_BYTES / 8 - 1], before = cqe.words[IBCHAN_CQE_BYTES / 8 - 2];
  const uint32_t count = 1u << random() % 15, opcode = mlx5dv_get_cqe_opcode(&cqe.plain);
  show_number("opcode", ibchan_cqe_any_opcode(tail), opcode);
  show_number("owner", ibchan_cqe_opcode(tail, n, count),
              mlx5dv_get_cqe_owner(&cqe.plain) == n / count % 2 ? opcode : MLX5_CQE_INVALID);
  show_number("index", ibchan_cqe_index(tail), be16toh(cqe.plain.wqe_counter));
  show_number("syndromes", ibchan_cqe_syndromes(before), cqe.error.vendor_err_synd << 8 | cqe.error.syndrome);
}

int main(int argc, char** argv) {
  show_number("constant", sizeof(struct ibchan_wqe), MLX5_SEND_WQE_BB);
  show_number("constant", IBCHAN_WQE_MAX_INLINE, MLX5_SEND_WQE_BB - offsetof(block, inlined.payload));
  show_number("constant", IBCHAN_CQE_BYTES, sizeof(struct mlx5_cqe64));
  show_number("constant", IBCHAN_CQE_SUCCESS, MLX5_CQE_REQ);
  show_number("constant", IBCHAN_CQE_INVALID, MLX5_CQE_INVALID);
  show_number("constant", IBCHAN_CQE_FLUSHED, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
  srandom(1);
  for (int round = 0; argc == 2 && round < atoi(argv[1]); round++) {
    requests(round);
    completion();
  }
}
