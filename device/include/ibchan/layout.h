// Code generated from internal/abi, which explains each field. DO NOT EDIT.
#pragma once

#include <ibchan/version.h>

enum {
  IBCHAN_LINE = 128,
  IBCHAN_SMALL_JOB = 32,
  IBCHAN_VC_COLLECTIVE = 0,
  IBCHAN_VC_TRANSFER = 1,
  IBCHAN_VC_USER = 2,
  IBCHAN_VCS = 3,
  IBCHAN_READ_BIT = 31,
  IBCHAN_STALL_SHIFT = 27,
  IBCHAN_STALL_CALL = 0,
  IBCHAN_STALL_MESSAGE = 1,
  IBCHAN_STALL_DATA = 2,
  IBCHAN_STALL_NIC = 3,
  IBCHAN_STALLS = 4,
  IBCHAN_FAULT_TIMEOUT = 1,
  IBCHAN_FAULT_PEER_LEFT = 2,
  IBCHAN_FAULT_MISMATCH = 3,
  IBCHAN_FAULT_RANGE = 4,
  IBCHAN_FAULT_UNLINKED = 5,
  IBCHAN_FAULT_COMPLETION = 6,
  IBCHAN_FAULT_PEER_AHEAD = 7,
  IBCHAN_AWAITED_DATA = 1,
  IBCHAN_AWAITED_SLOT = 2,
  IBCHAN_AWAITED_COMPLETION = 3,
  IBCHAN_AWAITED_SIGNAL = 4,
  IBCHAN_AWAITED_CALL = 5,
  IBCHAN_COUNT_BITS = 48,
  IBCHAN_HASH_FACTOR = 625341585,
  IBCHAN_LOGGED_CALLS = 256,
  IBCHAN_FINGERPRINT_BUFFERS = 32,
  IBCHAN_FINGERPRINT_CREDIT = 16,
  IBCHAN_LL_RANKS = 8,
  IBCHAN_LL_PACKETS = 512,
  IBCHAN_LL_OFFSET = 8192,
  IBCHAN_OFFER_OFFSET = 663552,
  IBCHAN_LAUNCH_TICKETS = 65536,
};

struct ibchan_comm {
  unsigned long long endpoints;
  unsigned long long state;
  unsigned long long trace;
  unsigned long long status;
  unsigned long long timeout_nanos;
  unsigned int rank;
  unsigned int size;
  unsigned int channels;
  unsigned int depth;
  unsigned int slot_bytes;
  unsigned short queue_depth;
  unsigned short vc;
};

struct ibchan_endpoint {
  unsigned long long ring;
  unsigned long long counter;
  unsigned long long peer_counter;
  unsigned long long queue;
  unsigned long long slot;
  unsigned long long freed;
  unsigned long long posted;
  unsigned long long completed;
  unsigned long long peer_ring;
  unsigned long long keys;
  unsigned long long signal;
  unsigned long long signals;
  unsigned long long flushes;
  unsigned long long work_queues;
  unsigned int lanes;
  unsigned int nics;
  unsigned int needs_flush;
  unsigned int max_put;
};

struct ibchan_keys {
  unsigned int local_control;
  unsigned int remote_control;
  unsigned int local_ring;
  unsigned int remote_ring;
};

struct ibchan_window {
  unsigned long long addrs;
  unsigned long long keys;
  unsigned long long bytes;
  unsigned long long multicast;
};

struct ibchan_window_keys {
  unsigned int local;
  unsigned int remote;
};

struct ibchan_queue_head {
  unsigned long long completed;
  unsigned long long flush_wanted;
  unsigned long long flushed;
  unsigned char padding_24[104];
};

struct ibchan_descriptor {
  unsigned long long local;
  unsigned long long remote;
  unsigned long long bytes;
  unsigned long long signal;
  unsigned long long add;
  unsigned int local_key;
  unsigned int remote_key;
  unsigned int signal_key;
  unsigned int lane;
  unsigned long long stamp;
};

struct ibchan_length {
  unsigned long long slot;
  unsigned long long bytes;
};

struct ibchan_fingerprint {
  unsigned long long count;
  unsigned int sequence;
  int root;
  unsigned short collective[7];
  unsigned short channels;
  unsigned long long plan;
  unsigned long long type;
  unsigned int op;
  unsigned int layout;
};

struct ibchan_log_entry {
  struct ibchan_fingerprint call;
  unsigned int builtin;
  unsigned int checksum;
};

struct ibchan_ll_state {
  unsigned int turn;
  unsigned int flags;
};

struct ibchan_state {
  unsigned int failed;
  unsigned int history;
  struct ibchan_log_entry last;
  unsigned char padding_72[56];
  unsigned long long blocks;
  unsigned long long rotations;
  unsigned int readers;
  unsigned int looked[16];
  unsigned char padding_212[44];
  struct ibchan_ll_state ll[512];
};

struct ibchan_tally {
  unsigned long long bytes;
  unsigned long long posts;
  unsigned long long stalls;
  unsigned char padding_24[8];
};

struct ibchan_call_log {
  unsigned int latest;
  unsigned int one_way;
  unsigned char padding_8[56];
  struct ibchan_log_entry entries[256];
};

struct ibchan_status {
  unsigned int failed;
  unsigned int hold;
  unsigned char padding_8[120];
  unsigned int fault;
  unsigned int awaited;
  int peer;
  int channel;
  unsigned int failure;
  unsigned char padding_148[4];
  struct ibchan_fingerprint mine;
  struct ibchan_fingerprint theirs;
  unsigned char padding_264[56];
  struct ibchan_call_log log;
};

struct ibchan_peer_status {
  unsigned int gone;
  unsigned int ahead;
  unsigned int sequence;
  unsigned char padding_12[4];
  unsigned int stalled[4];
};

struct ibchan_fingerprint_buffer {
  struct ibchan_fingerprint fingerprint;
  unsigned long long stamp;
  unsigned char padding_64[64];
};

struct ibchan_offer {
  unsigned long long input;
  unsigned long long output;
  unsigned long long number;
};

struct ibchan_ll_packet {
  unsigned long long words[64];
  unsigned long long displaced[2];
  unsigned char padding_528[112];
};

struct ibchan_trace_head {
  unsigned long long tickets;
  unsigned long long slots;
  unsigned char padding_16[112];
};

struct ibchan_call_record {
  struct ibchan_fingerprint call;
  unsigned short blocks;
  unsigned short channels;
  unsigned int stamp;
};

struct ibchan_block_record {
  unsigned long long start;
  unsigned long long stop;
  unsigned long long ticks;
  unsigned int copying;
  unsigned int reducing;
  unsigned int workers;
  unsigned int failed;
  unsigned int stamp;
  unsigned char padding_44[4];
};

struct ibchan_work_queue {
  unsigned long long wqes;
  unsigned long long cqes;
  unsigned long long send_record;
  unsigned long long doorbell;
  unsigned long long cq_record;
  unsigned long long sink;
  unsigned long long produced;
  unsigned long long consumed;
  unsigned int number;
  unsigned int sink_key;
  unsigned int wqe_count;
  unsigned int cqe_count;
  unsigned long long completed;
  unsigned long long tickets;
  unsigned int lanes;
  unsigned int depth;
  unsigned int expendable;
  unsigned char padding_108[20];
};

// NVRTC has no standard headers; it lays structs out as nvcc does.
#ifndef __CUDACC_RTC__
#include <assert.h>
#include <stddef.h>

static_assert(sizeof(struct ibchan_comm) == 64, "size");
static_assert(offsetof(struct ibchan_comm, state) == 8, "offset");
static_assert(offsetof(struct ibchan_comm, trace) == 16, "offset");
static_assert(offsetof(struct ibchan_comm, status) == 24, "offset");
static_assert(offsetof(struct ibchan_comm, timeout_nanos) == 32, "offset");
static_assert(offsetof(struct ibchan_comm, rank) == 40, "offset");
static_assert(offsetof(struct ibchan_comm, size) == 44, "offset");
static_assert(offsetof(struct ibchan_comm, channels) == 48, "offset");
static_assert(offsetof(struct ibchan_comm, depth) == 52, "offset");
static_assert(offsetof(struct ibchan_comm, slot_bytes) == 56, "offset");
static_assert(offsetof(struct ibchan_comm, queue_depth) == 60, "offset");
static_assert(offsetof(struct ibchan_comm, vc) == 62, "offset");
static_assert(sizeof(struct ibchan_endpoint) == 128, "size");
static_assert(offsetof(struct ibchan_endpoint, counter) == 8, "offset");
static_assert(offsetof(struct ibchan_endpoint, peer_counter) == 16, "offset");
static_assert(offsetof(struct ibchan_endpoint, queue) == 24, "offset");
static_assert(offsetof(struct ibchan_endpoint, slot) == 32, "offset");
static_assert(offsetof(struct ibchan_endpoint, freed) == 40, "offset");
static_assert(offsetof(struct ibchan_endpoint, posted) == 48, "offset");
static_assert(offsetof(struct ibchan_endpoint, completed) == 56, "offset");
static_assert(offsetof(struct ibchan_endpoint, peer_ring) == 64, "offset");
static_assert(offsetof(struct ibchan_endpoint, keys) == 72, "offset");
static_assert(offsetof(struct ibchan_endpoint, signal) == 80, "offset");
static_assert(offsetof(struct ibchan_endpoint, signals) == 88, "offset");
static_assert(offsetof(struct ibchan_endpoint, flushes) == 96, "offset");
static_assert(offsetof(struct ibchan_endpoint, work_queues) == 104, "offset");
static_assert(offsetof(struct ibchan_endpoint, lanes) == 112, "offset");
static_assert(offsetof(struct ibchan_endpoint, nics) == 116, "offset");
static_assert(offsetof(struct ibchan_endpoint, needs_flush) == 120, "offset");
static_assert(offsetof(struct ibchan_endpoint, max_put) == 124, "offset");
static_assert(sizeof(struct ibchan_keys) == 16, "size");
static_assert(offsetof(struct ibchan_keys, remote_control) == 4, "offset");
static_assert(offsetof(struct ibchan_keys, local_ring) == 8, "offset");
static_assert(offsetof(struct ibchan_keys, remote_ring) == 12, "offset");
static_assert(sizeof(struct ibchan_window) == 32, "size");
static_assert(offsetof(struct ibchan_window, keys) == 8, "offset");
static_assert(offsetof(struct ibchan_window, bytes) == 16, "offset");
static_assert(offsetof(struct ibchan_window, multicast) == 24, "offset");
static_assert(sizeof(struct ibchan_window_keys) == 8, "size");
static_assert(offsetof(struct ibchan_window_keys, remote) == 4, "offset");
static_assert(sizeof(struct ibchan_queue_head) == 128, "size");
static_assert(offsetof(struct ibchan_queue_head, flush_wanted) == 8, "offset");
static_assert(offsetof(struct ibchan_queue_head, flushed) == 16, "offset");
static_assert(offsetof(struct ibchan_queue_head, padding_24) == 24, "offset");
static_assert(sizeof(struct ibchan_descriptor) == 64, "size");
static_assert(offsetof(struct ibchan_descriptor, remote) == 8, "offset");
static_assert(offsetof(struct ibchan_descriptor, bytes) == 16, "offset");
static_assert(offsetof(struct ibchan_descriptor, signal) == 24, "offset");
static_assert(offsetof(struct ibchan_descriptor, add) == 32, "offset");
static_assert(offsetof(struct ibchan_descriptor, local_key) == 40, "offset");
static_assert(offsetof(struct ibchan_descriptor, remote_key) == 44, "offset");
static_assert(offsetof(struct ibchan_descriptor, signal_key) == 48, "offset");
static_assert(offsetof(struct ibchan_descriptor, lane) == 52, "offset");
static_assert(offsetof(struct ibchan_descriptor, stamp) == 56, "offset");
static_assert(sizeof(struct ibchan_length) == 16, "size");
static_assert(offsetof(struct ibchan_length, bytes) == 8, "offset");
static_assert(sizeof(struct ibchan_fingerprint) == 56, "size");
static_assert(offsetof(struct ibchan_fingerprint, sequence) == 8, "offset");
static_assert(offsetof(struct ibchan_fingerprint, root) == 12, "offset");
static_assert(offsetof(struct ibchan_fingerprint, collective) == 16, "offset");
static_assert(offsetof(struct ibchan_fingerprint, channels) == 30, "offset");
static_assert(offsetof(struct ibchan_fingerprint, plan) == 32, "offset");
static_assert(offsetof(struct ibchan_fingerprint, type) == 40, "offset");
static_assert(offsetof(struct ibchan_fingerprint, op) == 48, "offset");
static_assert(offsetof(struct ibchan_fingerprint, layout) == 52, "offset");
static_assert(sizeof(struct ibchan_log_entry) == 64, "size");
static_assert(offsetof(struct ibchan_log_entry, builtin) == 56, "offset");
static_assert(offsetof(struct ibchan_log_entry, checksum) == 60, "offset");
static_assert(sizeof(struct ibchan_ll_state) == 8, "size");
static_assert(offsetof(struct ibchan_ll_state, flags) == 4, "offset");
static_assert(sizeof(struct ibchan_state) == 4352, "size");
static_assert(offsetof(struct ibchan_state, history) == 4, "offset");
static_assert(offsetof(struct ibchan_state, last) == 8, "offset");
static_assert(offsetof(struct ibchan_state, padding_72) == 72, "offset");
static_assert(offsetof(struct ibchan_state, blocks) == 128, "offset");
static_assert(offsetof(struct ibchan_state, rotations) == 136, "offset");
static_assert(offsetof(struct ibchan_state, readers) == 144, "offset");
static_assert(offsetof(struct ibchan_state, looked) == 148, "offset");
static_assert(offsetof(struct ibchan_state, padding_212) == 212, "offset");
static_assert(offsetof(struct ibchan_state, ll) == 256, "offset");
static_assert(sizeof(struct ibchan_tally) == 32, "size");
static_assert(offsetof(struct ibchan_tally, posts) == 8, "offset");
static_assert(offsetof(struct ibchan_tally, stalls) == 16, "offset");
static_assert(offsetof(struct ibchan_tally, padding_24) == 24, "offset");
static_assert(sizeof(struct ibchan_call_log) == 16448, "size");
static_assert(offsetof(struct ibchan_call_log, one_way) == 4, "offset");
static_assert(offsetof(struct ibchan_call_log, padding_8) == 8, "offset");
static_assert(offsetof(struct ibchan_call_log, entries) == 64, "offset");
static_assert(sizeof(struct ibchan_status) == 16768, "size");
static_assert(offsetof(struct ibchan_status, hold) == 4, "offset");
static_assert(offsetof(struct ibchan_status, padding_8) == 8, "offset");
static_assert(offsetof(struct ibchan_status, fault) == 128, "offset");
static_assert(offsetof(struct ibchan_status, awaited) == 132, "offset");
static_assert(offsetof(struct ibchan_status, peer) == 136, "offset");
static_assert(offsetof(struct ibchan_status, channel) == 140, "offset");
static_assert(offsetof(struct ibchan_status, failure) == 144, "offset");
static_assert(offsetof(struct ibchan_status, padding_148) == 148, "offset");
static_assert(offsetof(struct ibchan_status, mine) == 152, "offset");
static_assert(offsetof(struct ibchan_status, theirs) == 208, "offset");
static_assert(offsetof(struct ibchan_status, padding_264) == 264, "offset");
static_assert(offsetof(struct ibchan_status, log) == 320, "offset");
static_assert(sizeof(struct ibchan_peer_status) == 32, "size");
static_assert(offsetof(struct ibchan_peer_status, ahead) == 4, "offset");
static_assert(offsetof(struct ibchan_peer_status, sequence) == 8, "offset");
static_assert(offsetof(struct ibchan_peer_status, padding_12) == 12, "offset");
static_assert(offsetof(struct ibchan_peer_status, stalled) == 16, "offset");
static_assert(sizeof(struct ibchan_fingerprint_buffer) == 128, "size");
static_assert(offsetof(struct ibchan_fingerprint_buffer, stamp) == 56, "offset");
static_assert(offsetof(struct ibchan_fingerprint_buffer, padding_64) == 64, "offset");
static_assert(sizeof(struct ibchan_offer) == 24, "size");
static_assert(offsetof(struct ibchan_offer, output) == 8, "offset");
static_assert(offsetof(struct ibchan_offer, number) == 16, "offset");
static_assert(sizeof(struct ibchan_ll_packet) == 640, "size");
static_assert(offsetof(struct ibchan_ll_packet, displaced) == 512, "offset");
static_assert(offsetof(struct ibchan_ll_packet, padding_528) == 528, "offset");
static_assert(sizeof(struct ibchan_trace_head) == 128, "size");
static_assert(offsetof(struct ibchan_trace_head, slots) == 8, "offset");
static_assert(offsetof(struct ibchan_trace_head, padding_16) == 16, "offset");
static_assert(sizeof(struct ibchan_call_record) == 64, "size");
static_assert(offsetof(struct ibchan_call_record, blocks) == 56, "offset");
static_assert(offsetof(struct ibchan_call_record, channels) == 58, "offset");
static_assert(offsetof(struct ibchan_call_record, stamp) == 60, "offset");
static_assert(sizeof(struct ibchan_block_record) == 48, "size");
static_assert(offsetof(struct ibchan_block_record, stop) == 8, "offset");
static_assert(offsetof(struct ibchan_block_record, ticks) == 16, "offset");
static_assert(offsetof(struct ibchan_block_record, copying) == 24, "offset");
static_assert(offsetof(struct ibchan_block_record, reducing) == 28, "offset");
static_assert(offsetof(struct ibchan_block_record, workers) == 32, "offset");
static_assert(offsetof(struct ibchan_block_record, failed) == 36, "offset");
static_assert(offsetof(struct ibchan_block_record, stamp) == 40, "offset");
static_assert(offsetof(struct ibchan_block_record, padding_44) == 44, "offset");
static_assert(sizeof(struct ibchan_work_queue) == 128, "size");
static_assert(offsetof(struct ibchan_work_queue, cqes) == 8, "offset");
static_assert(offsetof(struct ibchan_work_queue, send_record) == 16, "offset");
static_assert(offsetof(struct ibchan_work_queue, doorbell) == 24, "offset");
static_assert(offsetof(struct ibchan_work_queue, cq_record) == 32, "offset");
static_assert(offsetof(struct ibchan_work_queue, sink) == 40, "offset");
static_assert(offsetof(struct ibchan_work_queue, produced) == 48, "offset");
static_assert(offsetof(struct ibchan_work_queue, consumed) == 56, "offset");
static_assert(offsetof(struct ibchan_work_queue, number) == 64, "offset");
static_assert(offsetof(struct ibchan_work_queue, sink_key) == 68, "offset");
static_assert(offsetof(struct ibchan_work_queue, wqe_count) == 72, "offset");
static_assert(offsetof(struct ibchan_work_queue, cqe_count) == 76, "offset");
static_assert(offsetof(struct ibchan_work_queue, completed) == 80, "offset");
static_assert(offsetof(struct ibchan_work_queue, tickets) == 88, "offset");
static_assert(offsetof(struct ibchan_work_queue, lanes) == 96, "offset");
static_assert(offsetof(struct ibchan_work_queue, depth) == 100, "offset");
static_assert(offsetof(struct ibchan_work_queue, expendable) == 104, "offset");
static_assert(offsetof(struct ibchan_work_queue, padding_108) == 108, "offset");
#endif
