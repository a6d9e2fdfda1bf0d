// Captures and graphs. A graph runs nothing but one upload, and keeps its user objects until its last copy is
// destroyed.
#include "standin.h"

typedef struct object {
  struct object* next;
  void (*destroy)(void*);
  void* argument;
} object;

typedef struct {
  size_t x, y, z, level;
  int type;
  char *host, *device, *array, *reserved;
  size_t pitch, height;
} volume;

typedef struct {
  volume src, dst;
  size_t width, height, depth;
} box;

struct graph {
  uint64_t id;
  atomic_int copies;
  object* objects;
  box upload;
};

static struct graph* capture_of(const stream* s) { return (uintptr_t)s > 2 ? s->capture : NULL; }

int cuStreamIsCapturing(stream* s, int* status) {
  REQUIRE_CONTEXT;
  REQUIRE(standin_usable(s), INVALID_HANDLE);
  *status = capture_of(s) != NULL;
  return 0;
}

int cuStreamBeginCapture_v2(stream* s, int mode) {
  static atomic_ullong captures;
  REQUIRE((uintptr_t)s > 2 && !s->capture, NOT_SUPPORTED);
  REQUIRE(s->capture = malloc(sizeof *s->capture), OUT_OF_MEMORY);
  *s->capture = (struct graph){++captures, 1};
  standin_live++;
  return 0;
}

static int capture_info(stream* s, int* status, uint64_t* id, struct graph** graph, void*** nodes,
                        size_t* count) {
  static void* last = &last;  // One node stands for all.
  REQUIRE(*graph = capture_of(s), INVALID_VALUE);
  *status = 1;
  *id = (*graph)->id;
  *nodes = &last;
  *count = 1;
  return 0;
}

int cuStreamEndCapture(stream* s, struct graph** graph) {
  REQUIRE(*graph = capture_of(s), INVALID_VALUE);
  s->capture = NULL;
  return 0;
}

int cuUserObjectCreate(object** o, void* argument, void (*destroy)(void*), unsigned count, unsigned flags) {
  REQUIRE(count == 1, NOT_SUPPORTED);
  REQUIRE(*o = malloc(sizeof **o), OUT_OF_MEMORY);
  **o = (object){NULL, destroy, argument};
  return 0;
}

int cuUserObjectRelease(object* o, unsigned count) {
  o->destroy(o->argument);
  free(o);
  return 0;
}

int cuGraphRetainUserObject(struct graph* graph, object* o, unsigned count, unsigned flags) {
  REQUIRE(count == 1 && flags == 1, NOT_SUPPORTED);  // The reference moves to the graph.
  o->next = graph->objects;
  graph->objects = o;
  return 0;
}

int cuGraphInstantiateWithFlags(struct graph** copy, struct graph* graph, uint64_t flags) {
  graph->copies++;
  *copy = graph;
  return 0;
}

int cuGraphDestroy(struct graph* graph) {
  if (--graph->copies > 0) return 0;
  for (object *o = graph->objects, *next; o; o = next) {
    next = o->next;
    cuUserObjectRelease(o, 1);
  }
  free(graph);
  standin_live--;
  return 0;
}

int cuGraphExecDestroy(struct graph* graph) { return cuGraphDestroy(graph); }

int cuGraphAddEventRecordNode(void** node, struct graph* graph) {
  *node = graph;
  return 0;
}

int cuGraphAddEventWaitNode(void** node, struct graph* graph) {
  return cuGraphAddEventRecordNode(node, graph);
}

static atomic_int edges;

// Not part of CUDA: how many more edges have been added than removed.
int standin_edges(void) { return edges; }

static int count_edges(int sign, size_t count) {
  edges += sign * (int)count;
  return 0;
}

// Stricter than CUDA: a driver with edge data refuses the calls without it, which could lose it.
enum { HAS_EDGE_DATA = CUDA_VERSION >= 12030 };

int cuStreamGetCaptureInfo_v2(stream* s, int* status, uint64_t* id, struct graph** graph, void*** nodes,
                              size_t* count) {
  return HAS_EDGE_DATA ? NOT_SUPPORTED : capture_info(s, status, id, graph, nodes, count);
}

int cuGraphAddDependencies(struct graph* graph, void** from, void** to, size_t count) {
  return HAS_EDGE_DATA ? NOT_SUPPORTED : count_edges(1, count);
}

int cuGraphRemoveDependencies(struct graph* graph, void** from, void** to, size_t count) {
  return HAS_EDGE_DATA ? NOT_SUPPORTED : count_edges(-1, count);
}

#if CUDA_VERSION >= 12030
int cuStreamGetCaptureInfo_v3(stream* s, int* status, uint64_t* id, struct graph** graph, void*** nodes,
                              void** data, size_t* count) {
  *data = NULL;
  return capture_info(s, status, id, graph, nodes, count);
}

int cuGraphAddDependencies_v2(struct graph* graph, void** from, void** to, void* data, size_t count) {
  return count_edges(1, count);
}

int cuGraphRemoveDependencies_v2(struct graph* graph, void** from, void** to, void* data, size_t count) {
  return count_edges(-1, count);
}
#endif

int cuGraphUpload(void) { return 0; }

int cuGraphCreate(struct graph** graph, unsigned flags) {
  REQUIRE(*graph = malloc(sizeof **graph), OUT_OF_MEMORY);
  **graph = (struct graph){.copies = 1};
  standin_live++;
  return 0;
}

// It takes only whole rows, by unified addresses.
int cuGraphAddMemcpyNode(void** node, struct graph* graph, void** after, size_t count, const box* b,
                         void* context) {
  REQUIRE(context && b->width > 0 && b->width <= b->src.pitch && b->width <= b->dst.pitch, INVALID_VALUE);
  REQUIRE(b->src.type == 4 && b->dst.type == 4 && b->depth == 1 && !graph->upload.width, NOT_SUPPORTED);
  graph->upload = *b;
  *node = graph;
  return 0;
}

int cuGraphLaunch(const struct graph* graph, stream* s) {
  const box* b = &graph->upload;
  int result = b->width ? 0 : NOT_SUPPORTED;
  for (size_t y = 0; y < b->height && !result; y++)
    result = standin_upload(b->dst.device + y * b->dst.pitch, b->src.device + y * b->src.pitch, b->width, s);
  return result;
}
