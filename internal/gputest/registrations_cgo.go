//go:build cgo

package gputest

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>

static int registrations(int io) {
  const char* path = getenv("IBCHAN_LIBCUDA");
  void* driver = path ? dlopen(path, RTLD_NOW) : NULL;
  int (*count)(int) = driver ? dlsym(driver, "standin_registrations") : NULL;
  return count ? count(io) : -1;
}
*/
import "C"

// Registrations returns how many ranges of host memory and of I/O memory this process has registered with
// the stand-in driver. Without the stand-in both are -1.
func Registrations() (host, io int) { return int(C.registrations(0)), int(C.registrations(1)) }
