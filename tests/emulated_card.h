// Enough of CUDA to run a generated kernel on the CPU. The members of a team are coroutines, which
// meet at each shuffle.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__

static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
static thread_local ucontext_t members[32], launcher;
static thread_local unsigned long long lanes[2][32];
static thread_local int team_size, first_lane, shuffles[32], finished;

static void require(bool condition) { if (!condition) abort(); }

template <class T> T exchanged(unsigned mask, T x, int from) {
  const unsigned thread = threadIdx.x, own = thread % team_size;
  require(mask == (unsigned)(((1ull << team_size) - 1) << first_lane) && !finished);
  const int turn = shuffles[own]++ % 2;
  memcpy(&lanes[turn][own], &x, sizeof x);
  swapcontext(&members[own], &launcher);
  threadIdx.x = thread;
  memcpy(&x, &lanes[turn][from], sizeof x);
  return x;
}
template <class T> T __shfl_xor_sync(unsigned mask, T x, int gap) {
  return exchanged(mask, x, (threadIdx.x % team_size) ^ gap);
}
template <class T> T __shfl_sync(unsigned mask, T x, int from, int width) {
  require(width == team_size);
  return exchanged(mask, x, from);
}

inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

// Newton's method on log erfc, which is concave.
template <class T> T erfinv(T given) {
  const double y = fabs(given);
  if (!(y < 1)) return y == 1 ? given * INFINITY : NAN;
  double x = sqrt(-log1p(-y));
  for (int turn = 0; turn < 8 && y; turn++)
    x += ((x < 1 ? log1p(-erf(x)) : log(erfc(x))) - log1p(-y)) * erfc(x) * exp(x * x) * sqrt(M_PI) / 2;
  return copysign(x, given);
}

static thread_local void (*kernel)(void**);
static thread_local void** arguments;
static void run_member() { kernel(arguments); finished++; }

static void launch_all(void (*given)(void**), void** pointers, int team, int blocks, int block) {
  const size_t stack = 1 << 20;
  char* stacks = (char*)malloc(stack * team);
  kernel = given, arguments = pointers, team_size = team, blockDim.x = block;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (int first = 0; first < block; first += team) {
      threadIdx.x = first, first_lane = first % 32, finished = 0;
      if (team == 1) { run_member(); continue; }
      for (int own = 0; own < team; own++) {
        getcontext(&members[own]);
        members[own].uc_stack = {stacks + own * stack, 0, stack};
        members[own].uc_link = &launcher;
        makecontext(&members[own], run_member, 0);
        shuffles[own] = 0;
      }
      while (!finished)
        for (int own = 0; own < team; own++)
          threadIdx.x = first + own, swapcontext(&launcher, &members[own]);
      require(finished == team);  // else its members have branched apart
    }
  free(stacks);
}
