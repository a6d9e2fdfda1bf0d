// Memory. A device address is a host address that is in the list of regions.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin.h"

static const size_t GRANULE = 2 << 20, CAPACITY = (size_t)16 << 30;

enum {
  PLAIN = 1,
  MANAGED = 2,
  PINNED = 4,
  RESERVED = 8,
  MAPPING = 16,
  MULTICAST = 32,  // a mapping that only the self-test can use
  BACKED = PLAIN | MANAGED | PINNED | MAPPING
};

typedef struct region {
  struct region* next;
  char* base;
  size_t size;
  int kind, device;
  uint64_t access;         // of a mapping: a bit for each device
  const physical* object;  // of a multicast mapping
  physical* memory;        // of any other mapping
  uint64_t id;
  bool pooled;
  int fd;  // of plain memory that has been exported, and otherwise zero
  // These describe plain memory of another process, which has been opened so many times.
  int opens, pid;
  uint64_t exported_id;
} region;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static region* regions;
static atomic_size_t used[NO_OWNER + 1];

static region* find(const char* p, int kinds) {
  region* r = regions;
  while (r && !(r->kind & kinds && p >= r->base && p < r->base + r->size)) r = r->next;
  return r;
}

static void add(char* base, size_t size, int kind, int device) {
  static uint64_t ids;
  region* r = malloc(sizeof *r);
  if (!r) abort();
  *r = (region){regions, base, size, kind, device, .id = ++ids};
  regions = r;
  standin_live++;
}

static void forget(region* r) {
  region** link = &regions;
  while (*link != r) link = &(*link)->next;
  *link = r->next;
  free(r);
  standin_live--;
}

// Like the real driver's, these allocations are neither page-aligned nor zeroed.
enum { SKEW = 512, DIRTY = 4096 };

static int allocate(char** p, size_t n, int kind, bool pooled) {
  REQUIRE_CONTEXT;
  REQUIRE(n > 0, INVALID_VALUE);
  int device = standin_current();
  LOCKED;
  REQUIRE(used[device] + n <= CAPACITY, OUT_OF_MEMORY);
  char* base =
      mmap(NULL, n + SKEW, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(base != MAP_FAILED, OUT_OF_MEMORY);
  *p = base + SKEW;
  memset(*p, 0xa5, n < DIRTY ? n : DIRTY);
  add(*p, n, kind, device);
  regions->pooled = pooled;
  if (kind != PINNED) used[device] += n;
  return 0;
}

static int deallocate(char* p, int kinds) {
  REQUIRE_CONTEXT;
  standin_wait_for_kernels();
  LOCKED;
  region* r = find(p, kinds);
  REQUIRE(r && r->base == p && !r->opens, INVALID_VALUE);
  if (r->fd) close(r->fd);
  if (r->kind != PINNED) used[r->device] -= r->size;
  munmap(p - SKEW, r->size + SKEW);
  forget(r);
  return 0;
}

int cuMemAlloc_v2(char** p, size_t n) { return allocate(p, n, PLAIN, false); }
int cuMemAllocAsync(char** p, size_t n, stream* s) { return allocate(p, n, PLAIN, true); }
int cuMemAllocManaged(char** p, size_t n, unsigned flags) { return allocate(p, n, MANAGED, false); }
int cuMemHostAlloc(char** p, size_t n, unsigned flags) { return allocate(p, n, PINNED, false); }
int cuMemFree_v2(char* p) { return deallocate(p, PLAIN | MANAGED); }
int cuMemFreeHost(char* p) { return deallocate(p, PINNED); }

static bool is_legacy(const region* r) { return r->kind == PLAIN && !r->pooled; }

// An IPC handle names a descriptor of the exporting process.
typedef union {
  char bytes[64];
  struct {
    int pid, fd, device;
    size_t size;
    uint64_t id;
  };
} ipc_handle;

// The first export moves the memory to a file.
int cuIpcGetMemHandle(ipc_handle* handle, char* p) {
  REQUIRE_CONTEXT;
  LOCKED;
  region* r = find(p, PLAIN);
  REQUIRE(r && r->base == p && is_legacy(r) && !r->opens, INVALID_VALUE);
  if (!r->fd) {
    const ssize_t n = r->size + SKEW;
    r->fd = memfd_create("stand-in", MFD_CLOEXEC);
    if (write(r->fd, p - SKEW, n) != n ||
        mmap(p - SKEW, n, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, r->fd, 0) == MAP_FAILED)
      abort();
  }
  *handle = (ipc_handle){.pid = getpid(), .fd = r->fd, .device = r->device, .size = r->size, .id = r->id};
  return 0;
}

int cuIpcOpenMemHandle_v2(char** p, ipc_handle handle, unsigned flags) {
  REQUIRE_CONTEXT;
  REQUIRE(handle.pid != getpid(), INVALID_CONTEXT);
  REQUIRE(flags == 1 && standin_exists(handle.device), INVALID_VALUE);
  const int device = standin_current();
  REQUIRE(standin_can_access(device, handle.device), INVALID_DEVICE);
  standin_pause();
  LOCKED;
  region* r = regions;
  while (r && !(r->pid == handle.pid && r->exported_id == handle.id && r->device == device)) r = r->next;
  if (!r) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    const int fd = open(path, O_RDWR | O_CLOEXEC);
    REQUIRE(fd >= 0, INVALID_VALUE);
    char* base = mmap(NULL, handle.size + SKEW, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    REQUIRE(base != MAP_FAILED, OUT_OF_MEMORY);
    add(base + SKEW, handle.size, PLAIN, device);
    r = regions;
    r->pid = handle.pid;
    r->exported_id = handle.id;
  }
  r->opens++;
  *p = r->base;
  return 0;
}

int cuIpcCloseMemHandle(char* p) {
  REQUIRE_CONTEXT;
  standin_wait_for_kernels();
  LOCKED;
  region* r = find(p, PLAIN);
  REQUIRE(r && r->base == p && r->opens, INVALID_VALUE);
  if (--r->opens) return 0;
  munmap(p - SKEW, r->size + SKEW);
  forget(r);
  return 0;
}

int cuMemGetAddressRange_v2(char** base, size_t* size, char* p) {
  REQUIRE_CONTEXT;
  LOCKED;
  const region* r = find(p, BACKED);
  REQUIRE(r, NOT_FOUND);
  *base = r->base;
  *size = r->size;
  return 0;
}

int cuMemGetInfo_v2(size_t* available, size_t* total) {
  REQUIRE_CONTEXT;
  *available = CAPACITY - used[standin_current()];
  *total = CAPACITY;
  return 0;
}

// Physical memory is a memfd that ends in a trailer, so that any process can tell its owner.
typedef struct {
  int magic, device;
} trailer;

enum { MAGIC = 0x1bc4a9 };

typedef struct {
  int type, handle_types, location_type, device;
} properties;

static int adopt(physical** m, physical value) {
  if (!(*m = malloc(sizeof **m))) abort();
  **m = value;
  used[value.device] += value.charged;
  standin_live++;
  return 0;
}

int cuMemGetAllocationGranularity(size_t* n, const properties* p, int option) {
  *n = GRANULE;
  return 0;
}

int standin_create(physical** m, int device, size_t n) {
  REQUIRE(used[device] + n <= CAPACITY, OUT_OF_MEMORY);
  int fd = memfd_create("stand-in", MFD_CLOEXEC);
  REQUIRE(fd >= 0, OUT_OF_MEMORY);
  char dirt[DIRTY];
  memset(dirt, 0xa5, DIRTY);
  trailer t = {MAGIC, device};
  if (pwrite(fd, dirt, DIRTY, 0) != DIRTY || pwrite(fd, &t, sizeof t, n) != sizeof t) {
    close(fd);
    return OUT_OF_MEMORY;
  }
  return adopt(m, (physical){fd, device, n, n});
}

int standin_check_handle_types(uint64_t types) {
  REQUIRE(!(types & ~(DESCRIPTOR | (standin_offers("fabric") ? FABRIC : 0))), INVALID_VALUE);
  return types & FABRIC && !standin_offers("imex") ? NOT_PERMITTED : 0;
}

int cuMemCreate(physical** m, size_t n, const properties* p, uint64_t flags) {
  REQUIRE(n > 0 && n % GRANULE == 0 && p->type == 1 && p->location_type == 1, INVALID_VALUE);
  REQUIRE(standin_exists(p->device), INVALID_DEVICE);
  const int result = standin_check_handle_types(p->handle_types) ?: standin_create(m, p->device, n);
  if (!result) (*m)->handle_types = p->handle_types;
  return result;
}

static void unreference(physical* m) {
  if (m->more_references-- > 0) return;
  used[m->device] -= m->charged;
  close(m->fd);
  free(m);
  standin_live--;
}

int cuMemRelease(physical* m) {
  REQUIRE(!standin_release(m), INVALID_VALUE);
  unreference(m);
  return 0;
}

int cuMemRetainAllocationHandle(physical** m, char* p) {
  LOCKED;
  const region* r = find(p, MAPPING);
  REQUIRE(r, INVALID_VALUE);
  *m = r->memory;
  (*m)->more_references++;
  return 0;
}

// A fabric handle names a descriptor of the exporting process. It does not keep the memory.
typedef union {
  char bytes[64];
  struct {
    int pid, fd;
    ino_t inode;
  };
} fabric_handle;

int cuMemExportToShareableHandle(void* handle, physical* m, int type, uint64_t flags) {
  REQUIRE((type == DESCRIPTOR || type == FABRIC) && m->handle_types & type, INVALID_VALUE);
  REQUIRE(!m->team || !standin_fails(__func__), OUT_OF_MEMORY);
  if (type == DESCRIPTOR) return (*(int*)handle = dup(m->fd)) < 0 ? OUT_OF_MEMORY : 0;
  struct stat s;
  REQUIRE(!fstat(m->fd, &s), INVALID_VALUE);
  fabric_handle named = {0};
  named.pid = getpid();
  named.fd = m->fd;
  named.inode = s.st_ino;
  memcpy(handle, &named, sizeof named);
  return 0;
}

static int import(physical** m, int fd, int type) {
  struct stat s;
  trailer t;
  REQUIRE(!fstat(fd, &s) && pread(fd, &t, sizeof t, s.st_size - sizeof t) == sizeof t, INVALID_VALUE);
  REQUIRE(t.magic == MAGIC, INVALID_VALUE);
  REQUIRE(t.device == NO_OWNER || standin_exists(t.device), INVALID_DEVICE);
  REQUIRE(t.device != NO_OWNER || !standin_fails("cuMemImportFromShareableHandle"), OUT_OF_MEMORY);
  REQUIRE((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) >= 0, OUT_OF_MEMORY);
  adopt(m, (physical){fd, t.device, s.st_size - sizeof t, .handle_types = type});
  if (t.device == NO_OWNER) standin_open_team(*m);
  return 0;
}

int cuMemImportFromShareableHandle(physical** m, const void* handle, int type) {
  if (type == DESCRIPTOR) return import(m, (intptr_t)handle, type);
  REQUIRE(type == FABRIC && !standin_check_handle_types(type), INVALID_VALUE);
  fabric_handle named;
  memcpy(&named, handle, sizeof named);
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", named.pid, named.fd);
  struct stat s;
  REQUIRE(!stat(path, &s) && s.st_ino == named.inode, INVALID_VALUE);
  const int fd = open(path, O_RDWR | O_CLOEXEC);
  REQUIRE(fd >= 0, INVALID_VALUE);
  const int result = import(m, fd, type);
  close(fd);
  return result;
}

static char* blank(char* at, size_t n) {
  return mmap(at, n, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

int cuMemAddressReserve(char** p, size_t n, size_t alignment, char* hint, uint64_t flags) {
  REQUIRE(n > 0 && n % GRANULE == 0, INVALID_VALUE);
  // An odd multiple of the alignment, so that nobody gets more than was asked for.
  size_t unit = alignment ?: GRANULE;
  char* room = blank(NULL, n + 2 * unit);
  REQUIRE(room != MAP_FAILED, OUT_OF_MEMORY);
  size_t skip = (unit - (uintptr_t)room) % (2 * unit);
  *p = room + skip;
  if (skip) munmap(room, skip);
  munmap(*p + n, 2 * unit - skip);
  LOCKED;
  add(*p, n, RESERVED, -1);
  return 0;
}

int cuMemAddressFree(char* p, size_t n) {
  LOCKED;
  region* r = find(p, RESERVED);
  REQUIRE(r && r->base == p && r->size == n && !find(p, MAPPING | MULTICAST), INVALID_VALUE);
  munmap(p, n);
  forget(r);
  return 0;
}

int cuMemMap(char* p, size_t n, size_t offset, physical* m, uint64_t flags) {
  LOCKED;
  region* r = find(p, RESERVED);
  REQUIRE(r && p + n <= r->base + r->size && !find(p, MAPPING | MULTICAST), INVALID_VALUE);
  REQUIRE(offset == 0 && n == m->size, NOT_SUPPORTED);
  if (m->team) {
    int result = standin_map_team(m, p);
    REQUIRE(!result, result);
    add(p, n, MULTICAST, NO_OWNER);
    regions->object = m;
    return 0;
  }
  REQUIRE(mmap(p, n, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, m->fd, 0) == p, OUT_OF_MEMORY);
  add(p, n, MAPPING, m->device);
  regions->memory = m;
  m->more_references++;
  return 0;
}

int cuMemUnmap(char* p, size_t n) {
  LOCKED;
  region* r = find(p, MAPPING | MULTICAST);
  REQUIRE(r && r->base == p && r->size == n && blank(p, n) == p, INVALID_VALUE);
  physical* m = r->memory;
  forget(r);
  if (m) unreference(m);
  return 0;
}

typedef struct {
  int location_type, device, flags;
} permission;

int cuMemSetAccess(char* p, size_t n, const permission* to, size_t count) {
  LOCKED;
  region* r = find(p, MAPPING | MULTICAST);
  REQUIRE(r && r->base == p && r->size == n && count == 1 && to->location_type == 1 && to->flags == 3,
          INVALID_VALUE);
  REQUIRE(standin_exists(to->device) && (r->object || standin_can_access(to->device, r->device)),
          INVALID_DEVICE);
  REQUIRE(!r->object || !standin_fails(__func__), OUT_OF_MEMORY);
  r->access |= (uint64_t)1 << to->device;
  return 0;
}

const physical* standin_team_at(const char* p) {
  LOCKED;
  const region* r = find(p, MULTICAST);
  return r && r->base == p && r->access >> standin_current() & 1 ? r->object : NULL;
}

// Peer access is never enabled, so another device's memory is within reach only through a mapping.
static bool within_reach(const region* r) {
  const int device = standin_current();
  return r->kind == MAPPING ? r->access >> device & 1 : r->kind != PLAIN || r->device == device;
}

static int attribute(void* value, int which, const region* r) {
  const region* range = r->kind == MAPPING ? find(r->base, RESERVED) : r;
  // clang-format off
  switch (which) {
    case 2: *(unsigned*)value = r->kind == PINNED ? 1 : r->kind ? 2 : 0; break;  // host or device
    case 7: case 20: *(uint64_t*)value = r->id; break;  // of the buffer, and of its block
    case 8: *(bool*)value = r->kind == MANAGED; break;
    case 9: *(int*)value = r->device; break;
    case 10: *(bool*)value = is_legacy(r); break;
    case 11: *(char**)value = range->base; break;
    case 12: *(size_t*)value = range->size; break;
    case 13: *(bool*)value = r->kind != 0; break;  // mapped
    case 16: *(unsigned*)value = within_reach(r) ? 3 : 0; break;  // read and write
    case 18: *(size_t*)value = r->size; break;
    case 19: *(char**)value = r->base; break;
    default: return INVALID_VALUE;
  }
  // clang-format on
  return 0;
}

// Describes registered host memory that devices see at p as pinned memory, or returns NULL.
static const region* find_registered(const char* p, region* r) {
  *r = (region){.kind = PINNED};
  return standin_registered_range(p, &r->base, &r->size) ? r : NULL;
}

int cuPointerGetAttribute(void* value, int which, char* p) {
  LOCKED;
  region registered;
  const region* r = find(p, BACKED) ?: find_registered(p, &registered);
  if (r && which == 3) {  // the device's address
    *(char**)value = p;
    return r->kind == MAPPING || within_reach(r) ? 0 : INVALID_VALUE;
  }
  return r ? attribute(value, which, r) : INVALID_VALUE;
}

int cuPointerGetAttributes(unsigned count, int* which, void** values, char* p) {
  static const region unknown = {.device = -2};
  LOCKED;
  region registered;
  const region* r = find(p, BACKED) ?: find_registered(p, &registered) ?: &unknown;
  for (unsigned i = 0; i < count; i++) REQUIRE(!attribute(values[i], which[i], r), INVALID_VALUE);
  return 0;
}

// Whether the n bytes at p are all of the given kinds, and mapped for some device.
static bool covered(const char* p, size_t n, int kinds) {
  LOCKED;
  for (const char* end = p + n; p < end;) {
    region* r = find(p, kinds);
    REQUIRE(r && (r->kind != MAPPING || r->access), false);
    p = r->base + r->size;
  }
  return true;
}

bool standin_exportable(const char* p, size_t n) {
  if (covered(p, n, MAPPING)) return true;
  LOCKED;
  const region* r = find(p + SKEW, PLAIN) ?: find(p, PLAIN);
  return r && p + n - getpagesize() < r->base + r->size;
}

bool standin_allocated(const char* p, size_t n) {
  LOCKED;
  const region* r = regions;
  while (r && !(p < r->base + r->size && r->base < p + n)) r = r->next;
  return r;
}

// The host's address for the n bytes that devices see at p, or NULL.
static char* resolve(const char* p, size_t n) {
  return covered(p, n, BACKED) ? (char*)p : standin_registered(p, n);
}

int cuMemcpyDtoDAsync_v2(char* dst, const char* src, size_t n, stream* s) {
  REQUIRE_CONTEXT;
  REQUIRE(standin_usable(s), INVALID_HANDLE);
  REQUIRE((dst = resolve(dst, n)) && (src = resolve(src, n)), INVALID_VALUE);
  memmove(dst, src, n);
  return 0;
}

// Stricter than CUDA: it refuses what could queue behind a spinning kernel there, which is a copy with
// pageable memory, or on any stream but a non-blocking one of high priority.
static bool independent(const stream* s) { return (uintptr_t)s > 2 && s->flags == 1 && s->priority < 0; }

int standin_upload(char* dst, const char* src, size_t n, stream* s) {
  REQUIRE(independent(s) && covered(src, n, PINNED), NOT_SUPPORTED);
  return cuMemcpyDtoDAsync_v2(dst, src, n, s);
}

// A stream's copy of cuMemAlloc's memory runs in the primary context.
static void lock_owner(const char* p, size_t n) {
  if (covered(p, n, PLAIN)) standin_lock_context();
}

int cuMemcpyHtoDAsync_v2(char* dst, const char* src, size_t n, stream* s) {
  lock_owner(dst, n);
  return standin_upload(dst, src, n, s);
}

typedef struct {
  size_t x, y;
  int type;
  char *host, *device, *array;
  size_t pitch;
} plane;

typedef struct {
  plane src, dst;
  size_t width, height;
} rectangle;

// It takes only whole rows, from pinned memory, by unified addresses.
int cuMemcpy2DAsync_v2(const rectangle* r, stream* s) {
  REQUIRE(r->src.type == 4 && r->dst.type == 4 && !(r->src.x | r->src.y | r->dst.x | r->dst.y),
          NOT_SUPPORTED);
  REQUIRE(r->width > 0 && r->width <= r->src.pitch && r->width <= r->dst.pitch, INVALID_VALUE);
  int result = 0;
  for (size_t y = 0; y < r->height && !result; y++)
    result =
        cuMemcpyHtoDAsync_v2(r->dst.device + y * r->dst.pitch, r->src.device + y * r->src.pitch, r->width, s);
  return result;
}

int cuMemcpyDtoHAsync_v2(char* dst, const char* src, size_t n, stream* s) {
  REQUIRE(independent(s) && covered(dst, n, PINNED), NOT_SUPPORTED);
  lock_owner(src, n);
  return cuMemcpyDtoDAsync_v2(dst, src, n, s);
}

int cuMemsetD8Async(char* dst, unsigned char b, size_t n, stream* s) {
  REQUIRE_CONTEXT;
  REQUIRE(independent(s), NOT_SUPPORTED);
  REQUIRE(standin_usable(s), INVALID_HANDLE);
  REQUIRE(dst = resolve(dst, n), INVALID_VALUE);
  memset(dst, b, n);
  return 0;
}
