// Devices, contexts, streams, events and modules.
#include <unistd.h>

#include "standin.h"

atomic_long standin_live;

static int devices;
static const char* peers;
static atomic_int retained[MAX_DEVICES];  // a device's context is the address of its count
static _Thread_local atomic_int* stack[16];
static _Thread_local int depth, capture_mode;

int standin_current(void) { return depth ? stack[depth - 1] - retained : -1; }
bool standin_exists(int device) { return device >= 0 && device < devices; }
bool standin_can_access(int device, int owner) {
  return device == owner || peers[device * devices + owner] == '1';
}

bool standin_offers(const char* feature) { return !strstr(getenv("IBCHAN_STANDIN_LACKS") ?: "", feature); }

// Handles 0 to 2 are the default streams.
bool standin_usable(const stream* s) { return (uintptr_t)s <= 2 || s->device == standin_current(); }

// Not part of CUDA: what tests ask of the stand-in itself.
int standin_objects(void) { return standin_live; }
int standin_retained(int device) { return retained[device]; }

int cuGetErrorName(int code, const char** name) {
#define NAME(name, code) [code] = "CUDA_ERROR_" #name,
  static const char* const names[1000] = {RESULTS(NAME)};
  *name = code >= 0 && code < 1000 ? names[code] : NULL;
  return *name ? 0 : INVALID_VALUE;
}

int cuGetErrorString(int code, const char** text) {
  *text = code == NOT_SUPPORTED ? "operation not supported" : "refused by the stand-in driver";
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return 0;
}

int cuInit(unsigned flags) {
  const char* count = getenv("IBCHAN_STANDIN_DEVICES");
  devices = count ? atoi(count) : 0;
  peers = getenv("IBCHAN_STANDIN_PEERS");
  REQUIRE(devices > 0, NO_DEVICE);
  REQUIRE(!flags && devices <= MAX_DEVICES && peers && strlen(peers) == (size_t)devices * devices,
          INVALID_VALUE);
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = devices;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  REQUIRE(standin_exists(ordinal), INVALID_DEVICE);
  *device = ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int size, int device) {
  REQUIRE(standin_exists(device), INVALID_DEVICE);
  snprintf(name, size, "ibchan stand-in");
  return 0;
}

int cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
  REQUIRE(standin_exists(device), INVALID_DEVICE);
  for (int i = 0; i < 15; i++) uuid[i] = 0xa0 + i;
  uuid[15] = device;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int known[][2] = {
      {16, 132},                                 // multiprocessors
      {33, 0x3b + device},                       // PCI bus
      {34, 0},                                   // PCI device
      {50, 0},                                   // PCI domain
      {75, standin_offers("sm_90") ? 9 : 8},     // capability, major
      {76, 0},                                   // and minor
      {86, !standin_offers("pcie-to-host")},     // atomics to the host
      {88, !standin_offers("isolation")},        // pageable memory
      {97, 227 << 10},                           // shared bytes a block
      {110, standin_offers("gpudirect")},        // for mapped memory
      {116, standin_offers("gpudirect")},        // at all
      {117, standin_offers("flush") ? 3 : 2},    // by the host, by a stream
      {118, standin_offers("order") ? 100 : 0},  // for the owner
      {124, standin_offers("dma-buf")},
      {132, standin_has_multicast(device)},
  };
  REQUIRE(standin_exists(device), INVALID_DEVICE);
  if (attribute == 128 && standin_offers("fabric")) {
    *value = 1;
    return 0;
  }
  for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
    if (known[i][0] == attribute) {
      *value = known[i][1];
      return 0;
    }
  }
  return INVALID_VALUE;
}

int cuDeviceCanAccessPeer(int* can, int device, int peer) {
  REQUIRE(standin_exists(device) && standin_exists(peer), INVALID_DEVICE);
  *can = device != peer && standin_can_access(device, peer);  // to CUDA, a device is not its own peer
  return 0;
}

int cuDeviceGetP2PAttribute(int* value, int attribute, int device, int peer) {
  REQUIRE(standin_exists(device) && standin_exists(peer) && device != peer, INVALID_DEVICE);
  REQUIRE(attribute == 3, INVALID_VALUE);  // native atomics
  *value = standin_can_access(device, peer) && standin_offers("nvlink");
  return 0;
}

int cuDevicePrimaryCtxRetain(atomic_int** context, int device) {
  REQUIRE(standin_exists(device), INVALID_DEVICE);
  *context = &retained[device];
  retained[device]++;
  return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  REQUIRE(standin_exists(device) && retained[device] > 0, INVALID_CONTEXT);
  retained[device]--;
  return 0;
}

int cuCtxPushCurrent_v2(atomic_int* context);

// Another context is one more reference to the primary one.
int cuCtxCreate_v2(atomic_int** context, unsigned flags, int device) {
  REQUIRE(standin_offers("contexts"), OUT_OF_MEMORY);
  return cuDevicePrimaryCtxRetain(context, device) ?: cuCtxPushCurrent_v2(*context);
}

int cuCtxDestroy_v2(atomic_int* context) { return cuDevicePrimaryCtxRelease_v2(context - retained); }

int cuCtxSetLimit(int limit, size_t value) {
  REQUIRE_CONTEXT;
  return 0;
}

int cuCtxPushCurrent_v2(atomic_int* context) {
  REQUIRE(context >= retained && context < retained + devices && *context > 0 && depth < 16, INVALID_CONTEXT);
  stack[depth++] = context;
  return 0;
}

int cuCtxPopCurrent_v2(atomic_int** context) {
  REQUIRE_CONTEXT;
  *context = stack[--depth];
  return 0;
}

int cuCtxGetDevice(int* device) {
  REQUIRE_CONTEXT;
  *device = standin_current();
  return 0;
}

int cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  REQUIRE_CONTEXT;
  *least = 0;
  *greatest = -5;
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  int old = capture_mode;
  capture_mode = *mode;
  *mode = old;
  return 0;
}

int cuStreamCreateWithPriority(stream** s, unsigned flags, int priority) {
  REQUIRE_CONTEXT;
  REQUIRE(*s = malloc(sizeof **s), OUT_OF_MEMORY);
  **s = (stream){standin_current(), flags, priority};
  standin_live++;
  return 0;
}

// A kernel's gate is the number in the first byte of its argument. It is shut from the launch on.
static atomic_ullong shut;
static atomic_long blocked;

void standin_open_gate(int gate) { shut &= ~(1ull << gate); }
int standin_blocked(void) { return blocked; }
void standin_wait_for_kernels(void) { blocked += shut != 0; }

static atomic_bool held_up;

// Not part of CUDA: stands for a thread that frees memory while a kernel runs.
void standin_hold_up(int held) { held_up = held; }

void standin_lock_context(void) {
  while (held_up) usleep(100);
}

static int check_stream(const stream* s) {
  REQUIRE_CONTEXT;
  return standin_usable(s) ? 0 : INVALID_HANDLE;
}

// The default streams have no gates.
static uint64_t gates_of(const stream* s) { return (uintptr_t)s > 2 ? s->gates & shut : 0; }

static void put_behind(stream* s, uint64_t gates) {
  if ((uintptr_t)s > 2) s->gates |= gates;
}

int cuStreamQuery(stream* s) { return check_stream(s) ?: gates_of(s) ? NOT_READY : 0; }

#if CUDA_VERSION >= 12000
int cuStreamGetId(stream* s, unsigned long long* id) {
  *id = (uintptr_t)s;
  return check_stream(s);
}
#endif

int cuStreamSynchronize(stream* s) {
  while (cuStreamQuery(s) == NOT_READY) usleep(100);
  return check_stream(s);
}

int cuStreamDestroy_v2(stream* s) {
  REQUIRE_CONTEXT;
  REQUIRE((uintptr_t)s > 2 && standin_usable(s), INVALID_HANDLE);
  free(s);
  standin_live--;
  return 0;
}

// An event has as little to it as a stream.
typedef stream event;

int cuEventCreate(event** e, unsigned flags) { return cuStreamCreateWithPriority(e, flags, 0); }

int cuEventDestroy_v2(event* e) {
  standin_lock_context();
  return cuStreamDestroy_v2(e);
}

int cuEventQuery(event* e) { return e ? cuStreamQuery(e) : INVALID_HANDLE; }

int cuEventRecord(event* e, stream* s) {
  REQUIRE(e && !check_stream(e), INVALID_HANDLE);
  e->gates = gates_of(s);
  return check_stream(s);
}

int cuStreamWaitEvent(stream* s, event* e, unsigned flags) {
  REQUIRE(e && !flags, INVALID_VALUE);
  put_behind(s, gates_of(e));
  return check_stream(s);
}

// A module is its image. Only in PTX does the stand-in look for a kernel's name.
static bool is_ptx(const char* image) { return strstr(image, ".version"); }

int cuModuleLoadDataEx(const char** module, const char* image, unsigned count, int* options, void** values) {
  REQUIRE_CONTEXT;
  REQUIRE(is_ptx(image) || !strncmp(image, "\177ELF", 4) || !strncmp(image, "\x50\xed\x55\xba", 4),
          INVALID_IMAGE);
  *module = image;
  standin_live++;
  return 0;
}

static const char PROBE[] = "multicast_probe", GATE[] = "gate", COPY[] = "copy_runs", HOLD[] = "hold_stream",
                  FETCH[] = "fetch_bytes";

int cuModuleGetFunction(const char** function, const char* module, const char* name) {
  REQUIRE_CONTEXT;
  REQUIRE(!is_ptx(module) || strstr(module, name), NOT_FOUND);
  const char* const known[] = {PROBE, GATE, COPY, HOLD, FETCH};
  *function = module;
  for (size_t i = 0; i < sizeof known / sizeof *known; i++)
    if (!strcmp(name, known[i])) *function = known[i];
  return 0;
}

// It finds only arrays of bytes, in PTX.
int cuModuleGetGlobal_v2(unsigned long long* p, size_t* size, const char* module, const char* name) {
  REQUIRE_CONTEXT;
  const char* found = is_ptx(module) ? strstr(module, name) : NULL;
  REQUIRE(found && sscanf(found + strlen(name), "[%zu]", size) == 1, NOT_FOUND);
  *p = (uintptr_t)found;
  return 0;
}

static int check_function(const char* function) {
  REQUIRE_CONTEXT;
  return function ? 0 : INVALID_HANDLE;
}

int cuFuncGetAttribute(int* value, int attribute, const char* function) {
  enum { PTX_VERSION = 5 };
  *value = attribute == PTX_VERSION && function == GATE && standin_offers("sm_90") ? 90 : 0;
  return check_function(function);
}

int cuFuncSetAttribute(const char* function, int attribute, int value) { return check_function(function); }

#if CUDA_VERSION >= 12040
int cuFuncLoad(const char* function) { return check_function(function); }
int cuFuncGetParamInfo(const char* function, size_t index, size_t* offset, size_t* size) {
  return NOT_SUPPORTED;
}
#endif

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const char* function, int threads,
                                                size_t shared) {
  int by_threads = threads > 1024 ? 0 : 2048 / threads,
      by_memory = shared ? (227 << 10) / shared : by_threads;
  *blocks = by_threads < by_memory ? by_threads : by_memory;
  return check_function(function);
}

typedef struct {
  unsigned shape[7];
  stream* stream;
  const struct {
    int id;
    uint64_t value[8];
  }* attributes;
  unsigned attribute_count;
} launch_config;

static atomic_int early_launches, remote_launches, parameter_sum;

// Not part of CUDA: what tests ask of the stand-in itself.
int standin_early_launches(void) { return early_launches; }
int standin_remote_launches(void) { return remote_launches; }
int standin_parameter_sum(void) { return parameter_sum; }

static void note_launch(const launch_config* config, const char* function, unsigned char** parameters) {
  enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6, MEM_SYNC_DOMAIN = 10, REMOTE = 1 };
  for (unsigned i = 0; i < config->attribute_count; i++) {
    early_launches += config->attributes[i].id == PROGRAMMATIC_STREAM_SERIALIZATION;
    remote_launches +=
        config->attributes[i].id == MEM_SYNC_DOMAIN && (int)config->attributes[i].value[0] == REMOTE;
  }
  // A driver that cannot describe parameters reads them all the same. The gate then has two, of 2 KiB each.
  if (CUDA_VERSION >= 12040 || function != GATE || !parameters) return;
  for (int i = 0; i < 4096; i++) parameter_sum += parameters[i / 2048][i % 2048];
}

int cuMemcpyDtoDAsync_v2(char* dst, const char* src, size_t n, stream* s);

// Package transfer's kernel copies a run with each block.
static int copy_runs(const launch_config* config, void** extra) {
  const struct {
    char *dst, *src;
    size_t n, padding;
  }* runs = *(void**)extra[1];
  standin_lock_context();
  int result = 0;
  for (unsigned i = 0; i < config->shape[0] && !result; i++)
    if (runs[i].n) result = cuMemcpyDtoDAsync_v2(runs[i].dst, runs[i].src, runs[i].n, config->stream);
  return result;
}

// Its other kernel runs until the host releases it. One can run at a time, at the last gate.
enum { HOLD_GATE = 63 };

static void* await_release(void* argument) {
  atomic_ullong* released = argument;
  while (!*released) usleep(1000);
  standin_open_gate(HOLD_GATE);
  return NULL;
}

static int hold_stream(stream* s, void** extra) {
  const uint64_t gate = 1ull << HOLD_GATE;
  REQUIRE(!(atomic_fetch_or(&shut, gate) & gate), NOT_SUPPORTED);
  put_behind(s, gate);
  pthread_t thread;
  return pthread_create(&thread, NULL, await_release, *(void**)extra[1]) ?: pthread_detach(thread);
}

int cuLaunchKernelEx(const launch_config* config, const char* function, void** parameters, void** extra) {
  note_launch(config, function, (unsigned char**)parameters);
  if (function == GATE && !check_stream(config->stream)) {
    if ((uintptr_t)config->stream > 2 && config->stream->capture) return 0;
    const uint64_t gate = 1ull << *(unsigned char*)extra[1];
    shut |= gate;
    put_behind(config->stream, gate);
    return 0;
  }
  if (function == FETCH) {
    const size_t n = *(size_t*)parameters[2], threads = (size_t)config->shape[0] * config->shape[3];
    return cuMemcpyDtoDAsync_v2(*(char**)parameters[0], *(char**)parameters[1], n < threads ? n : threads,
                                config->stream);
  }
  if (function == COPY) return copy_runs(config, extra);
  if (function == HOLD) return check_stream(config->stream) ?: hold_stream(config->stream, extra);
  return check_stream(config->stream) ?: function == PROBE ? standin_multicast_probe(extra) : NOT_SUPPORTED;
}
