// Linked in front of the stand-in CUDA driver, this makes graphs that print what is done to them.
// A replay takes a millisecond.
#include <stdio.h>
#include <unistd.h>

static int say(const char* step) { return fprintf(stderr, "graph: %s\n", step), 0; }

int cuStreamBeginCapture_v2(void) { return say("begin"); }
int cuStreamEndCapture(void* stream, void** graph) { return *graph = stream, 0; }
int cuGraphInstantiateWithFlags(void** ready, void* graph) { return *ready = graph, say("end"); }
int cuGraphUpload(void) { return 0; }
int cuGraphDestroy(void) { return 0; }
int cuGraphLaunch(void) { return usleep(1000), say("replay"); }
int cuGraphExecDestroy(void) { return say("close"); }
