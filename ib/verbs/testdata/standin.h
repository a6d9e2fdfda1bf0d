// What the stand-ins for libibverbs and libmlx5 share.
//
//   STANDIN_DIR     holds the file log, and the FIFOs events and notices
//   STANDIN_QUIRKS  words that change what the device does; read at every call
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../abi_direct.h"
#include "../symbols.h"

#define DECLARE(result, name, ...) result name(__VA_ARGS__);

// Its name is that of its kind, for the log.
struct ibv_pd {
  const char* name;
};

static bool quirk(const char* word) { return strstr(getenv("STANDIN_QUIRKS") ?: "", word); }

static int open_file(const char* name, int flags) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_DIR"), name);
  return open(path, flags | O_CLOEXEC);
}

#define LOG(format, ...)                             \
  do {                                               \
    int log = open_file("log", O_WRONLY | O_APPEND); \
    dprintf(log, format "\n", ##__VA_ARGS__);        \
    close(log);                                      \
  } while (0)

#define REFUSE(condition, error) \
  if (condition) return errno = error, NULL
