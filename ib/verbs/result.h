// How the failures of rdma-core become errnos.
#pragma once

#include <errno.h>
#include <stdlib.h>

static inline int last_error(void) { return errno ? errno : EIO; }

// Providers report failure as an errno, as its negative, or as -1 with errno set.
static inline int error_of(int result) { return result == -1 ? last_error() : abs(result); }
