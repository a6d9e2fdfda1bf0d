// How a transfer falls into channels and slots.
#pragma once

#include "header.cuh"

namespace ibchan::kernels {

// What one slot carries of a transfer. The first on channel 0 opens with a header, for the receiver to check.
struct Piece {
  u64 offset;
  u32 bytes, header;

  __device__ bool exists() const { return bytes + header != 0; }
};

// This block's share of a transfer. Channels take tiles in turn, and the first tile shares the header's slot
// if there is room.
class Share {
 public:
  __device__ Share(const Comm& comm, u64 total, bool has_header)
      : total_(total),
        channels_(comm.channels),
        tile_(comm.slot_bytes),
        has_header_(has_header && blockIdx.x == 0) {
    // All rings of a peer have at most 1 GiB, so this needs no slow division of 64 bits.
    if (total < channels_ * tile_) {
      // This is blockShare in Go.
      const auto shared_by = [&](u32 blocks) { return (static_cast<u32>(total) + blocks - 1) / blocks; };
      const u32 share = max(shared_by(channels_), min(shared_by(kFewBlocks), kBlockBytes));
      tile_ = min((share + kCopyBytes - 1) / kCopyBytes * kCopyBytes, tile_);
    }
    header_alone_ = has_header_ && min(u64{tile_}, total) + kHeaderBytes > comm.slot_bytes;
  }

  __device__ Piece piece(u64 slot) const {
    const u32 header = has_header_ && slot == 0 ? kHeaderBytes : 0;
    if (header_alone_ && slot == 0) return {0, 0, header};
    const u64 offset = min(((slot - header_alone_) * channels_ + blockIdx.x) * tile_, total_);
    return {offset, static_cast<u32>(min(u64{tile_}, total_ - offset)), header};
  }

 private:
  u64 total_;
  u32 channels_, tile_;
  bool has_header_, header_alone_;
};

// Copies a piece. Only a slot that has been filled will be read again.
__device__ inline void copy_piece(Group group, char* dst, const char* src, u32 bytes, bool fills_slot) {
  copy(group, dst, fills_slot ? Cache::keep() : Cache::stream(), src, Cache::stream(), bytes);
}

__device__ inline Group group_of(const TransferArgs& args, u32 number) {
  const u32 first = args.first_warp[number];
  return Group(first * kWarp, (args.first_warp[number + 1] - first) * kWarp, 1 + number);
}

}  // namespace ibchan::kernels
