// The LL (low latency) protocol, for kernels whose ranks map each other's windows. A packet is 16 bytes from
// each lane of a warp. It announces itself, so it needs no counter and no fence.
//
// Each 64-bit word gives up its lowest bit for a flag, and a lane's two displaced bits travel in a byte with
// a flag of its own. Every lap of a ring writes all of them and flips the flag, so what is stale is always
// one lap old, and no count of packets can wrap into it.
#pragma once

#include <ibchan/copy.cuh>
#include <ibchan/mapped.cuh>

namespace ibchan {

// A ring of packets in the receiver's part of a window, which one warp fills and one warp reads. Both number
// its packets from 0 for the life of the window, and leave out none.
//
// It has no credits. The sender must know, from the packets that it has received, that number - kDepth has
// been read. Packets order no other memory.
template <u32 kDepth>
class PacketRing {
 public:
  static_assert(kDepth != 0 && (kDepth & (kDepth - 1)) == 0, "the flag must follow a number across its wrap");
  static constexpr u32 kBytes = (kDepth * kWarp * (sizeof(uint4) + 1) + 127) / 128 * 128;

  // The kBytes at memory are aligned to 16, or better to 128, and were zero before the first packet.
  __device__ explicit PacketRing(char* memory) : memory_(memory) {}

  // Sends this lane's part of a packet.
  __device__ void send(u32 number, uint4 data) const {
    const u32 flag = flag_of(number), displaced = flag | (data.x & 1) << 1 | (data.z & 1) << 2;
    detail::store_relaxed(reinterpret_cast<u64*>(words(number)), join(data.x & ~1u | flag, data.y),
                          join(data.z & ~1u | flag, data.w));
    asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(byte(number)), "r"(displaced) : "memory");
  }

  // Waits for the packet of one number in count rings, from 1 to kMost, that lie end to end from this one on.
  // Rank peer(i) fills ring i. It then calls use(i, data) with this lane's part of each, in order. All lanes
  // of the warp call it.
  template <int kMost, class Peer, class Use>
  __device__ bool receive(const Comm& comm, u32 number, int count, Peer peer, Use use) const {
    constexpr u32 kPollsTogether = 64;
    const u32 flag = flag_of(number);
#pragma unroll 1
    for (u32 polls = 1;; ++polls) {
      const char *first_words = opaque(words(number)), *first_byte = opaque(byte(number));
      Arrival arrivals[kMost];
      u32 stale = 0;
      // All loads are on their way before the first is looked at.
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        arrivals[i] = {{flag, 0, flag, 0}, flag};
        if (i < count) arrivals[i].load(first_words + i * kBytes, first_byte + i * kBytes);
      }
#pragma unroll
      for (const Arrival& a : arrivals) stale |= a.flags_against(flag);
      if (__ballot_sync(kAllLanes, stale & 1) == 0) {
#pragma unroll
        for (int i = 0; i < kMost; ++i) {
          if (i < count) use(i, arrivals[i].data());
        }
        return true;
      }
      if (__builtin_expect(polls < kPollsTogether, true)) continue;
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (!PacketRing(memory_ + i * kBytes).await(comm, peer(i), number)) return false;
      }
    }
  }

 private:
  __device__ static u32 flag_of(u32 number) { return ~number / kDepth & 1; }

  // The halves pass through assembly, or the compiler would test and mask them in 64 bits.
  __device__ static u64 join(u32 low, u32 high) {
    u64 word;
    asm("mov.b64 %0, {%1, %2};" : "=l"(word) : "r"(low), "r"(high));
    return word;
  }

  struct Arrival {
    uint4 flagged;
    u32 displaced;

    __device__ void load(const char* words, const char* byte) {
      asm volatile(
          "{ .reg .b64 low, high; ld.relaxed.sys.global.v2.u64 {low, high}, [%5];"
          "ld.relaxed.sys.global.u8 %4, [%6]; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
          : "=r"(flagged.x), "=r"(flagged.y), "=r"(flagged.z), "=r"(flagged.w), "=r"(displaced)
          : "l"(words), "l"(byte)
          : "memory");
    }

    // The lowest bit is set if something has yet to arrive.
    __device__ u32 flags_against(u32 flag) const {
      return flagged.x ^ flag | flagged.z ^ flag | displaced ^ flag;
    }

    __device__ uint4 data() const {
      return {flagged.x & ~1u | displaced >> 1 & 1, flagged.y, flagged.z & ~1u | displaced >> 2, flagged.w};
    }
  };

  __device__ static u32 place(u32 number) { return number % kDepth * kWarp + lane_id(); }
  __device__ char* words(u32 number) const { return memory_ + place(number) * sizeof(uint4); }
  __device__ char* byte(u32 number) const { return memory_ + kDepth * kWarp * sizeof(uint4) + place(number); }

  // In a long wait only one of the late lanes polls, and it also watches for errors.
  __device__ bool await(const Comm& comm, int peer, u32 number) const {
    const auto arrived = [&] {
      Arrival a;
      a.load(words(number), byte(number));
      return (a.flags_against(flag_of(number)) & 1) == 0;
    };
    const bool waits = lane_id() == __ffs(__ballot_sync(kAllLanes, !arrived())) - 1;
    return __all_sync(kAllLanes, !waits || poll_until(comm, peer, arrived));
  }

  char* memory_;
};

}  // namespace ibchan
