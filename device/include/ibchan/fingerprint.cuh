// The buffers through which a rank sends a peer its fingerprints.
#pragma once

#include <ibchan/cursor.cuh>

namespace ibchan::detail {

// A system fence would cost more than all the rest. So between mapped peers, each 32 bits of a fingerprint
// share a 64-bit store with a flag, and are known to have come by that.
class FingerprintCursor : public Cursor {
 public:
  using Cursor::Cursor;

 protected:
  static constexpr int kParts = sizeof(Fingerprint) / sizeof(u32);
  static_assert(kParts % 2 == 0 && kParts * sizeof(u64) <= sizeof(ibchan_fingerprint_buffer),
                "a buffer holds the parts");

  __device__ void open(int peer, u32 direction) {
    Cursor::open({peer, -1}, 2 * comm_.channels + direction, 0);
  }

  __device__ u64 buffer_offset() const {
    return e_.slot % IBCHAN_FINGERPRINT_BUFFERS * sizeof(ibchan_fingerprint_buffer);
  }

  // The flag is never zero, as a new buffer is, and never what the buffer last held.
  __device__ u32 flag() const { return e_.slot << 1 | 1; }

  // Only the user's own collectives share rings with the user's messages.
  __device__ Fingerprint with_labels(Fingerprint f) const {
    if (comm_.vc == IBCHAN_VC_USER) f.count |= e_.signals << IBCHAN_COUNT_BITS;
    return f;
  }

  __device__ void save() const {
    home_->freed = e_.freed;
    save_slots(home_);
  }
};

class FingerprintSender : public FingerprintCursor {
 public:
  using FingerprintCursor::FingerprintCursor;

  __device__ void open(int peer) { FingerprintCursor::open(peer, kToPeer); }

  __device__ bool announce(const Fingerprint& call) {
    const u64 want = e_.slot + 1 - IBCHAN_FINGERPRINT_BUFFERS;
    if (!await_cached(e_.counter, want, e_.freed, IBCHAN_AWAITED_CALL) || !await_queue(comm_.queue_depth))
      return false;
    const Fingerprint mine = with_labels(call);
    const u64 buffer = e_.ring + buffer_offset(), remote = e_.peer_ring + buffer_offset();
    if (mapped()) {
      store_flagged(at<u64>(buffer), mine);
    } else {
      at<ibchan_fingerprint_buffer>(buffer)->fingerprint = mine;
      const ibchan_keys k = keys(0);
      post({buffer, remote, sizeof mine, remote + sizeof mine, IBCHAN_FINGERPRINT_BUFFERS, k.local_control,
            k.remote_control, k.remote_control, 0},
           e_.slot);
    }
    advance();
    save();
    return true;
  }

 private:
  __device__ void store_flagged(u64* buffer, const Fingerprint& f) const {
    u32 parts[kParts];
    memcpy(parts, &f, sizeof f);
    const u64 high = u64{flag()} << 32;
#pragma unroll
    for (int i = 0; i < kParts; i += 2) store_relaxed(buffer + i, high | parts[i], high | parts[i + 1]);
  }
};

class FingerprintReceiver : public FingerprintCursor {
 public:
  using FingerprintCursor::FingerprintCursor;

  __device__ void open(int peer) { FingerprintCursor::open(peer, kFromPeer); }

  // To read all parts at once takes more registers than most callers have.
  template <bool kAtOnce>
  __device__ bool verify(const Fingerprint& call) {
    const Fingerprint mine = with_labels(call);
    const u64 buffer = e_.ring + buffer_offset();
    bool equal = false;
    if (mapped()) {
      const auto arrived = [&] {
        equal = true;
        if (kAtOnce) return have_arrived<0, kParts>(at<u64>(buffer), mine, equal);
        return have_arrived<0, 8>(at<u64>(buffer), mine, equal) &&
               have_arrived<8, kParts>(at<u64>(buffer), mine, equal);
      };
      if (!ok_ || !await(comm_, place_, IBCHAN_AWAITED_CALL, arrived)) return false;
    } else {
      if (!await_data(buffer + sizeof mine, e_.slot + 1, IBCHAN_AWAITED_CALL)) return false;
      equal = same(mine, at<ibchan_fingerprint_buffer>(buffer)->fingerprint);
    }
    if (!equal) report_mismatch(mine, at<u32>(buffer), mapped() ? 2 : 1);
    return equal && release();
  }

 private:
  // The credit needs no fence, since it depends on the values that were read.
  __device__ bool release() {
    if (++e_.slot - e_.freed == IBCHAN_FINGERPRINT_CREDIT) {
      if (!await_queue(comm_.queue_depth)) return false;
      mapped() ? store_relaxed(at<u64>(e_.peer_counter), e_.slot)
               : post_credit(e_.slot - IBCHAN_FINGERPRINT_CREDIT, IBCHAN_FINGERPRINT_CREDIT);
      e_.posted += !mapped();
      e_.freed = e_.slot;
    }
    save();
    return true;
  }

  // Says whether some parts have come, and clears equal unless they are f's. The very last load acquires:
  // what the peer did ahead of a fence and its fingerprint comes before what this thread does next.
  template <int kFirst, int kEnd>
  __device__ bool have_arrived(const u64* buffer, const Fingerprint& f, bool& equal) const {
    u64 words[kParts];
#pragma unroll
    for (int i = kFirst; i < kEnd; i += 2) {
      if (i + 2 < kParts) {
        load_relaxed(buffer + i, words[i], words[i + 1]);
      } else {
        words[i] = load_relaxed(buffer + i);
        words[i + 1] = load_acquire(buffer + i + 1);
      }
    }
    u32 parts[kParts], stale = 0, difference = 0;
    memcpy(parts, &f, sizeof f);
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      stale |= words[i] >> 32 ^ flag();
      difference |= words[i] ^ parts[i];
    }
    equal = equal && difference == 0;
    return stale == 0;
  }

  // Fails the communicator. The peer's parts lie a stride apart.
  __device__ void report_mismatch(const Fingerprint& mine, const u32* theirs, int stride) const {
    fail(comm_, IBCHAN_FAULT_MISMATCH, place_, [&](ibchan_status& status) {
      status.mine = mine;
#pragma unroll 1
      for (int i = 0; i < kParts; ++i)
        reinterpret_cast<u32*>(&status.theirs)[i] = load_relaxed(theirs + i * stride);
    });
  }

  __device__ static bool same(const Fingerprint& a, const Fingerprint& b) {
    constexpr int kWords = sizeof(Fingerprint) / sizeof(u64);
    u64 x[kWords], y[kWords], difference = 0;
    memcpy(x, &a, sizeof a);
    memcpy(y, &b, sizeof b);
#pragma unroll
    for (int i = 0; i < kWords; ++i) difference |= x[i] ^ y[i];
    return difference == 0;
  }
};

}  // namespace ibchan::detail
