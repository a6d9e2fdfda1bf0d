// The first round trip of a queue pair that kernels will drive.
#include <ibchan/mlx5_queue.h>
#include <ibchan/memory.cuh>

#include "layout.cuh"

using ibchan::u64;
using ibchan::detail::at;

// The host finds failures by itself, and launches this again until the descriptor has completed.
extern "C" __global__ void ibgda_probe(const __grid_constant__ ibchan::kernels::ProbeArgs args) {
  ibchan_work_queue* lanes = at<ibchan_work_queue>(args.work_queues);
  const u64 posted = args.descriptor.stamp;
  if (args.posts) ibchan_mlx5_post(lanes, &args.descriptor, 0, posted - 1);
  // It polls for about as long as a round trip takes.
  for (int i = 0; i < 32 && lanes->completed != posted; ++i) ibchan_mlx5_poll(lanes, posted);
  at<ibchan_queue_head>(args.head)->completed = lanes->completed;
}
