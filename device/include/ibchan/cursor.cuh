// The protocol, as one thread runs it on a private copy of an endpoint. Package channel is its twin in Go.
#pragma once

#include <ibchan/await.cuh>
#include <ibchan/ibgda.cuh>

namespace ibchan::detail {

// A division is slow, and the usual divisors need none.
template <class N>
__device__ inline u32 modulo(N n, u32 m) {
  return (m & (m - 1)) == 0 ? n & (m - 1) : n % m;
}

// What one thread needs in order to publish what another has waited for. If the peer is mapped, that is a
// counter and its new value, and otherwise the numbers of the slot (or signal) and the descriptor.
struct Mark {
  u64 first, second;
};

// Several threads may follow one endpoint in step. One of them publishes, and one that has waited saves.
class Cursor {
 public:
  // A cursor on nothing, for threads that have no peer to serve.
  __device__ explicit Cursor(const Comm& comm) : comm_(comm) {}

  __device__ bool ok() const { return ok_; }
  __device__ bool is_open() const { return home_ != nullptr; }

  __device__ char* slot() const { return at<char>(e_.ring + slot_offset()); }

  __device__ bool mapped() const { return e_.queue == 0; }

  __device__ Mark mark() const {
    return mapped() ? Mark{e_.peer_counter, e_.slot + 1} : Mark{e_.slot, e_.posted};
  }

  // Goes back to a mark, if the peer is not mapped. The cursor is then good for that one post only.
  __device__ void rewind(Mark mark) {
    e_.slot = e_.signals = mark.first;
    e_.posted = mark.second;
  }

  // Passes the slot on to a mapped peer without a fence. A credit needs none once the slot has been copied
  // out, since the copy's stores have waited for its loads.
  __device__ void publish_relaxed() const { store_relaxed(at<u64>(e_.peer_counter), e_.slot + 1); }

  // Counts a label for the next fingerprint, if this is the user's channel 0.
  __device__ void count_label(u32 direction) const {
    if (home_ == nullptr || place_.channel != 0 || comm_.vc != IBCHAN_VC_USER) return;
    ++fingerprint_endpoint(comm_, place_.peer, direction)->signals;
  }

  __device__ void advance() {
    ++e_.slot;
    e_.posted += !mapped();
  }

  __device__ void save() const {
    if (home_ == nullptr) return;
    home_->freed = e_.freed;
    home_->signals = e_.signals;
    save_slots();
  }

  // Saves only what passing slots changes, so that the rest takes no registers meanwhile.
  __device__ void save_slots() const {
    if (home_ != nullptr) save_slots(home_ - comm_.vc);
  }

  // Lets the compiler drop all that only a NIC needs.
  __device__ void assume_mapped() { e_.queue = e_.posted = e_.completed = e_.flushes = e_.needs_flush = 0; }

  __device__ void close() {
    save();
    home_ = nullptr;
    e_ = {};
    place_ = {};
  }

 protected:
  // The payload, earlier puts, or the reads of a slot, before the counter that announces them.
  __device__ static void store(Mark mark) { store_release(at<u64>(mark.first), mark.second); }

  // first is the column's first endpoint, which has the state of the queue.
  __device__ void save_slots(ibchan_endpoint* first) const {
    home_->slot = e_.slot;
    if (mapped()) return;
    first->posted = e_.posted;
    first->completed = e_.completed;
    first->flushes = e_.flushes;
  }

  __device__ void open(Place place, u32 column, u32 vc) {
    place_ = place;
    const ibchan_endpoint* first = endpoint(comm_, place.peer, column);
    home_ = endpoint(comm_, place.peer, column) + vc;
    e_ = *home_;
    // All virtual channels post to one queue.
    e_.posted = first->posted;
    e_.completed = first->completed;
    e_.flushes = first->flushes;
    ok_ = !failed(comm_);
    if (e_.lanes != 0) return;
    fail(comm_, IBCHAN_FAULT_UNLINKED, place);
    home_ = nullptr;
    ok_ = false;
  }

  __device__ void open_channel(int peer, int channel, u32 direction) {
    if (static_cast<u32>(peer) >= comm_.size || peer == comm_.rank ||
        static_cast<u32>(channel) >= comm_.channels) {
      fail(comm_, IBCHAN_FAULT_RANGE, {peer, channel});
      return;
    }
    open({peer, channel}, 2 * channel + direction, comm_.vc);
  }

  __device__ u64 slot_offset() const { return u64{modulo(e_.slot, comm_.depth)} * comm_.slot_bytes; }
  __device__ u32 slot_lane() const { return mapped() ? 0 : modulo(e_.slot, e_.lanes); }
  __device__ ibchan_keys keys(u32 lane) const { return at<ibchan_keys>(e_.keys)[lane % e_.nics]; }

  // Waits until a counter reaches want, unless its value as last seen will do. What the counter's writer did
  // before raising it is then visible.
  __device__ bool await_cached(u64 counter, u64 want, u64& seen, u32 awaited) {
    if (!ok_ || reached(seen, want)) return ok_;
    return ok_ = await(comm_, place_, awaited,
                       [&] { return reached(seen = load_acquire(at<u64>(counter)), want); });
  }

  // Waits for a counter that announces data, and until that data can be read.
  __device__ bool await_data(u64 counter, u64 want, u32 awaited) {
    u64 seen = want - 1;
    if (!await_cached(counter, want, seen, awaited) || e_.needs_flush == 0) return ok_;
    // The NIC wrote the data before the counter, but this GPU may show them in either order until the
    // host has flushed. The acquire above keeps the request behind the counter.
    ibchan_queue_head* head = at<ibchan_queue_head>(e_.queue);
    store_relaxed(&head->flush_wanted, ++e_.flushes);
    return await_host_flush(head, e_.flushes);
  }

  __device__ bool await_host_flush(const ibchan_queue_head* head, const u64& request) {
    // This waits for the rank's own proxy, which does not leave when the peer does. The acquire puts
    // the host's flush before the reads of the data.
    const Place self = {static_cast<int>(comm_.rank), place_.channel};
    return ok_ = await(comm_, self, IBCHAN_AWAITED_COMPLETION,
                       [&] { return reached(load_acquire(&head->flushed), request); });
  }

  // Waits until fewer than limit descriptors are outstanding. The acquire puts the proxy's and the NIC's
  // reads of the others, and of their payloads, before this thread reuses either.
  __device__ bool await_queue(u32 limit) {
    const u64 want = e_.posted + 1 - limit;
    if (mapped() || !ok_ || reached(e_.completed, want)) return ok_;
    return ok_ = await(comm_, place_, IBCHAN_AWAITED_COMPLETION, [&] {
             e_.completed = e_.work_queues == 0
                                ? load_acquire(at<u64>(e_.queue))
                                : poll_nic(e_.work_queues, e_.posted, comm_.state, comm_.status, place_);
             return reached(e_.completed, want);
           });
  }

  // Publishes descriptor number `posted`, for which there must be room. `old` is the value of the peer's
  // counter before the signal. A descriptor has no room for it, so a proxy keeps count for itself.
  __device__ void post(ibchan_descriptor d, u64 old) const {
    if (e_.work_queues != 0) {
      d.stamp = e_.posted + 1;
      post_to_nic(e_.work_queues, d, old);
      return;
    }
    post_to_proxy(d);
  }

  __device__ void post_to_proxy(const ibchan_descriptor& d) const {
    ibchan_descriptor* entry =
        at<ibchan_descriptor>(e_.queue + sizeof(ibchan_queue_head)) + modulo(e_.posted, comm_.queue_depth);
    // Few, wide stores: each crosses PCIe by itself.
    ulonglong2* words = reinterpret_cast<ulonglong2*>(entry);
    words[0] = {d.local, d.remote};
    words[1] = {d.bytes, d.signal};
    words[2] = {d.add, d.local_key | u64{d.remote_key} << 32};
    *reinterpret_cast<uint2*>(&entry->signal_key) = {d.signal_key, d.lane};
    store_release(&entry->stamp, e_.posted + 1);  // The payload and the descriptor before the proxy's cue.
  }

  __device__ void post_credit(u64 first, u64 slots) const {
    post({0, 0, 0, e_.peer_counter, slots, 0, 0, keys(0).remote_control, 0}, first);
  }

  const Comm& comm_;
  ibchan_endpoint* home_ = nullptr;
  ibchan_endpoint e_ = {};
  Place place_ = {};
  bool ok_ = false;
};

class SendCursor : public Cursor {
 public:
  static constexpr bool kSends = true;

  using Cursor::await_queue;
  using Cursor::Cursor;

  __device__ void open(int peer, int channel) { open_channel(peer, channel, kToPeer); }

  __device__ void save_slots() const {
    if (home_ != nullptr) home_->freed = e_.freed;
    Cursor::save_slots();
  }

  // Whether wait would end without more from the peer.
  __device__ bool ready() const {
    const u64 want = e_.slot + 1 - comm_.depth;
    return !ok_ || reached(e_.freed, want) || reached(load_relaxed(at<u64>(e_.counter)), want);
  }

  // Waits until the slot may be filled: the peer has read its last contents, and so has the NIC.
  __device__ bool wait() { return wait_for_credit() && await_queue(comm_.depth); }

  __device__ bool wait_for_credit() {
    return await_cached(e_.counter, e_.slot + 1 - comm_.depth, e_.freed, IBCHAN_AWAITED_SLOT);
  }

  // Waits until the peer has read all slots so far.
  __device__ bool wait_for_all_credits() {
    return await_cached(e_.counter, e_.slot, e_.freed, IBCHAN_AWAITED_SLOT);
  }

  // Hands the filled slot to the peer.
  __device__ void publish(u32 bytes) const {
    if (mapped()) {
      store(mark());
      return count(bytes);
    }
    const ibchan_keys k = keys(slot_lane());
    post_slot(e_.ring + slot_offset(), k.local_ring, bytes, k);
  }

  // Tallies a slot, a put or a signal. It comes after the release, which would wait for it.
  __device__ void count(u64 bytes) const { detail::count(comm_, place_, bytes, 1); }

  // Has the NIC fill the peer's slot from this rank's part of a window.
  __device__ void publish_from(const Window& src, u64 offset, u32 bytes) const {
    const u32 key = window_keys(src, slot_lane()).local;
    post_slot(at<u64>(src.addrs)[comm_.rank] + offset, key, bytes, keys(slot_lane()));
  }

  // Counts a put or a signal that another thread will make.
  __device__ Mark mark_put(bool signal) {
    e_.signals += signal;
    return mapped() ? Mark{e_.signal, e_.signals} : Mark{e_.signals - signal, e_.posted++};
  }

  // How many of a put's bytes one descriptor can take.
  __device__ u64 piece(u64 bytes) const { return e_.max_put == 0 ? bytes : min(bytes, u64{e_.max_put}); }

  // Has the NIC write bytes from src to dst, if the peer is not mapped, and then signals if asked to.
  __device__ void put(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset, u64 bytes,
                      bool signal) {
    e_.signals += signal;
    if (mapped()) {
      if (signal) store_release(at<u64>(e_.signal), e_.signals);  // Earlier puts before the signal.
      return count(bytes);
    }
    post(describe_put(dst, dst_offset, src, src_offset, bytes, signal), e_.signals - 1);
    ++e_.posted;
    count(bytes);
  }

  __device__ ibchan_descriptor describe_put(const Window& dst, u64 dst_offset, const Window& src,
                                            u64 src_offset, u64 bytes, bool signal) const {
    // A channel's puts and signals share one lane, so a signal is behind them all.
    const u32 lane = place_.channel % e_.lanes;
    ibchan_descriptor d = {0, 0, bytes, signal ? e_.signal : 0, 1, 0, 0, keys(lane).remote_control, lane};
    if (bytes != 0) {
      d.local = at<u64>(src.addrs)[comm_.rank] + src_offset;
      d.remote = at<u64>(dst.addrs)[place_.peer] + dst_offset;
      d.local_key = window_keys(src, lane).local;
      d.remote_key = window_keys(dst, lane).remote;
    }
    return d;
  }

  // Has the NIC read one or more bytes from the peer's part of src to this rank's part of dst. The peer is
  // not mapped.
  __device__ void get(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset, u64 bytes) {
    // It is the put in the other direction, and so shares the lane of the channel's signals.
    ibchan_descriptor d = describe_put(src, src_offset, dst, dst_offset, bytes, false);
    if (e_.work_queues != 0) {
      d.stamp = e_.posted + 1;
      post_read_to_nic(e_.work_queues, d);
    } else {
      d.lane |= 1u << IBCHAN_READ_BIT;
      post_to_proxy(d);
    }
    ++e_.posted;
  }

  // Whether the owner must wait for its gets at once, and expose them. Without a proxy later requests could
  // pass them, and a flush does not expose them.
  __device__ bool must_await_gets() const { return e_.work_queues != 0 || e_.needs_flush != 0; }

  // Waits until what the NIC wrote for completed gets can be read, as await_data does for the peer's data.
  __device__ bool expose_gets() {
    if (!ok_ || e_.needs_flush == 0) return ok_;
    // The host has answered all earlier requests. The acquire of the completion keeps this one behind it.
    ibchan_queue_head* head = at<ibchan_queue_head>(e_.queue);
    const u64 request = load_relaxed(&head->flushed) + 1;
    store_relaxed(&head->flush_wanted, request);
    return await_host_flush(head, request);
  }

  // Waits until all that was posted has taken effect.
  __device__ bool flush() {
    if (mapped()) fence();  // Stores to the mapped peer before whatever follows the flush.
    return await_queue(1);
  }

 private:
  __device__ const ibchan_window_keys& window_keys(const Window& w, u32 lane) const {
    return at<ibchan_window_keys>(w.keys)[place_.peer * e_.nics + lane % e_.nics];
  }

  __device__ void post_slot(u64 local, u32 local_key, u32 bytes, ibchan_keys k) const {
    const u32 lane = slot_lane();
    post({local, e_.peer_ring + slot_offset(), bytes, e_.peer_counter + lane * IBCHAN_LINE, e_.lanes,
          local_key, k.remote_ring, k.remote_control, lane},
         e_.slot);
    count(bytes);
  }
};

class RecvCursor : public Cursor {
 public:
  static constexpr bool kSends = false;

  using Cursor::Cursor;

  __device__ void open(int peer, int channel) { open_channel(peer, channel, kFromPeer); }

  // Whether wait would end without more from the peer.
  __device__ bool ready() const { return !ok_ || reached(load_relaxed(at<u64>(data_ready())), e_.slot + 1); }

  // Waits until the slot holds data, and its credit can be posted.
  __device__ bool wait() {
    return await_queue(comm_.queue_depth) && await_data(data_ready(), e_.slot + 1, IBCHAN_AWAITED_DATA);
  }

  // Hands the slot back to the peer.
  __device__ void publish(u32) const { mapped() ? store(mark()) : post_credit(e_.slot, 1); }

  __device__ bool wait_for_signals(u64 n) {
    e_.signals += n;
    return await_data(e_.signal, e_.signals, IBCHAN_AWAITED_SIGNAL);
  }

 private:
  __device__ u64 data_ready() const { return e_.counter + slot_lane() * IBCHAN_LINE; }
};

}  // namespace ibchan::detail
