// A stand-in for the CUDA driver, over host memory. It runs no kernels but the self-test of multicast, the
// copier's and those of package transfer, and all happens at once, except behind a kernel named "gate", which
// runs until the test opens that gate. It states the ABI for itself, so that it checks package gpu instead of
// agreeing with it.
//
//   IBCHAN_STANDIN_DEVICES  the number of devices
//   IBCHAN_STANDIN_PEERS    a matrix of 0 and 1, row by row: whether the row's device can access the column's
//   IBCHAN_STANDIN_LACKS    any of gpudirect, dma-buf, order and flush: what the devices do not offer a NIC;
//                           and io[N] if device N registers no I/O memory
//                           and sm_90 if they are of compute capability 8.0
//                           and isolation if their kernels can access pageable memory
//                           and nvlink if only PCIe joins them
//                           and pcie-to-host if they have a coherent link to the CPU
//                           and contexts if they have none but the primary one
//                           and fabric if the driver does not know of fabric handles, or imex if it refuses
//                           them
//   IBCHAN_STANDIN_MULTICAST  [N] for each device N that has multicast
#ifndef IBCHAN_STANDIN_H_
#define IBCHAN_STANDIN_H_

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The CUresults that it returns.
#define RESULTS(X)                       \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(NO_DEVICE, 100)                      \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_IMAGE, 200)                  \
  X(INVALID_CONTEXT, 201)                \
  X(INVALID_HANDLE, 400)                 \
  X(NOT_FOUND, 500)                      \
  X(NOT_READY, 600)                      \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(NOT_PERMITTED, 800)                  \
  X(NOT_SUPPORTED, 801)

#define ENUMERATOR(name, code) name = code,
enum { RESULTS(ENUMERATOR) };

enum { MAX_DEVICES = 64 };

// The types of handle.
enum { DESCRIPTOR = 1, FABRIC = 8 };

// Whether memory can be made with these types of handle, as a CUresult.
int standin_check_handle_types(uint64_t types);

// The objects that have been made and not destroyed.
extern atomic_long standin_live;

// The device of the thread's current context, or -1.
int standin_current(void);
bool standin_exists(int device);
bool standin_can_access(int device, int owner);
bool standin_offers(const char* feature);

// Whether the n bytes at p are the pages of some device memory that is not managed.
bool standin_exportable(const char* p, size_t n);

// Whether any of the n bytes at p are memory that the driver allocated.
bool standin_allocated(const char* p, size_t n);

// The host's address for n bytes of registered memory that devices see at p, or NULL.
char* standin_registered(const char* p, size_t n);

// Finds the registered host memory that devices see at p, as they see it.
bool standin_registered_range(const char* p, char** base, size_t* size);

// A handle of physical memory or, if it has a team, of a multicast object.
typedef struct {
  int fd, device;
  size_t size, charged;
  struct team* team;
  int uses;                    // by bindings
  atomic_int more_references;  // by mappings and by cuMemRetainAllocationHandle
  unsigned handle_types;       // that it can be exported by
} physical;

// The device of a multicast object.
enum { NO_OWNER = MAX_DEVICES };

int standin_create(physical** m, int device, size_t n);

// The multicast object that is mapped at p for the current device, or NULL.
const physical* standin_team_at(const char* p);

// The parts that multicast has in the calls for memory and kernels. Those that return an int return a
// CUresult.
bool standin_has_multicast(int device);
bool standin_fails(const char* call);
void standin_open_team(physical* m);
int standin_map_team(physical* m, const char* p);
int standin_release(physical* m);
int standin_multicast_probe(void** extra);

typedef struct {
  int device;
  unsigned flags;
  int priority;
  atomic_ullong gates;  // a bit for each gate that the work so far waits for
  struct graph* capture;
} stream;

// Returns at once, unless a test has asked for a stall.
void standin_pause(void);

// Counts a call that the real driver would hold up, if a kernel is waiting at a gate.
void standin_wait_for_kernels(void);

// Waits as long as a test has the primary context held up.
void standin_lock_context(void);

// Copies from pinned memory, whether or not the primary context is held up. It returns a CUresult.
int standin_upload(char* dst, const char* src, size_t n, stream* s);

// Whether s is a stream of the current context.
bool standin_usable(const stream* s);

static inline void unlock(pthread_mutex_t** m) { pthread_mutex_unlock(*m); }
// Holds the file's mutex until the end of the block.
#define LOCKED \
  __attribute__((cleanup(unlock), unused)) pthread_mutex_t* locked = (pthread_mutex_lock(&mutex), &mutex)

#define REQUIRE(condition, result) \
  if (!(condition)) return result
#define REQUIRE_CONTEXT REQUIRE(standin_current() >= 0, INVALID_CONTEXT)

#endif  // IBCHAN_STANDIN_H_
