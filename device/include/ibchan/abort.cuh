// For a kernel that finds a mistake in its own data.
#pragma once

#include <ibchan/await.cuh>

namespace ibchan {
namespace detail {

// The cause takes the place of the two fingerprints in the status, which a range fault otherwise leaves zero.
__device__ __noinline__ inline void abort(u64 state, u64 status, const char* cause, long long a, long long b,
                                          long long c) {
  fail(Comm{0, state, 0, status}, IBCHAN_FAULT_RANGE, {-1, -1}, [&](ibchan_status& s) {
    char* text = reinterpret_cast<char*>(&s.mine);
    const char* end = text + sizeof s.mine + sizeof s.theirs;
    const auto write = [&](char letter) {
      if (text != end) *text++ = letter;
    };
    for (; *cause != 0; ++cause) {
      if (cause[0] != '{' || cause[1] != '}') {
        write(*cause);
        continue;
      }
      if (a < 0) write('-');
      const u64 n = a < 0 ? -static_cast<u64>(a) : a;
      u64 power = 1;
      while (n / power >= 10) power *= 10;
      for (; power != 0; power /= 10) write('0' + n / power % 10);
      a = b, b = c, ++cause;
    }
  });
}

}  // namespace detail

// Fails the communicator on every rank, as Comm.Abort does in Go. Each {} in cause stands for the next of the
// numbers, and the error has the first 112 bytes of that text. Any thread may call it. The first failure is
// the one that counts.
__device__ inline void abort(const Comm& comm, const char* cause, long long a = 0, long long b = 0,
                             long long c = 0) {
  detail::abort(comm.state, comm.status, cause, a, b, c);
}

}  // namespace ibchan
