// Runs a launch: a fiber for each thread, and two blocks at a time.
//
// The order is as unkind as the rules allow. A warp, and a lane within it, runs until it has to wait,
// from the first or from the last. Shared memory starts as NaN, and so does the target of an
// asynchronous copy, which lands only when something waits for it. In every other block, TMA's
// copies land at once instead.
#pragma once
#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "models.h"

enum { WARP = 32, RESIDENT = 2, MOST_THREADS = 1024, STACK_BYTES = 1 << 17 };
enum { LONGEST_CHAIN = 4 };  // of launches that overlap
enum { HASTE = 64 };  // the second block is so much faster than the first
enum { SHARED_START = 64, MOST_SHARED_BYTES = 227 * 1024, CANARY_BYTES = 4096 };

Index threadIdx, blockIdx;
unsigned char *emu_shared;

// Saves the registers that a call has to keep, and goes on with another stack.
extern "C" void emu_switch(void **saved, void *next);
asm(R"(.text
emu_switch:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret)");

// Asynchronous work, in the groups that it was committed in.
struct Queue {
  std::vector<std::function<void()>> work;
  std::vector<size_t> ends;

  void commit() { ends.push_back(work.size()); }
  void finish(size_t running) {
    if (ends.size() <= running) return;
    const size_t done = ends[ends.size() - running - 1];
    for (size_t n = 0; n < done; n++) work[n]();
    work.erase(work.begin(), work.begin() + done);
    ends.erase(ends.begin(), ends.end() - running);
    for (size_t &end : ends) end -= done;
  }
};

struct Thread {
  void *stack;
  const long *watched;  // it cannot go on while this is `seen`
  long seen, releases_seen, polls;
  bool is_done;
  Queue copies;
};
struct Meeting { int arrived = 0, votes = 0, result = 0; long count = 0; };
struct Warp { Meeting meeting; const void *instruction; void *operands[WARP]; Queue products; };
struct MemoryBarrier { int count, missing, bytes; long phase; };

struct Block {
  int index = -1, running = 0, shared_bytes = 0;
  bool is_reversed = false;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Meeting barriers[16];
  std::map<uint32_t, MemoryBarrier> memory_barriers;
  std::deque<std::function<void()>> transfers;
  alignas(1024) unsigned char shared[SHARED_START + MOST_SHARED_BYTES + CANARY_BYTES];
};

static Block all_blocks[LONGEST_CHAIN * RESIDENT], *blocks = all_blocks, *block;
static void *scheduler, **parameters;
static const Kernel *kernel;
static std::string failure;
static long releases;
static int cooperating;  // the blocks of a cooperative launch, which all run at once
static Meeting grid_meeting;

static Thread &thread() { return block->threads[threadIdx.x]; }
static Warp &warp() { return block->warps[threadIdx.x / WARP]; }

static void wait_while(const long &value) {
  thread().watched = &value;
  thread().seen = value;
  emu_switch(&thread().stack, scheduler);
}

// Ends the launch. Outside a fiber, it only notes the cause.
static bool is_in_fiber;
static void require(bool condition, const char *problem) {
  if (condition) return;
  failure = problem;
  if (is_in_fiber) emu_switch(&thread().stack, scheduler);
}

static unsigned char *shared_at(uint32_t address, int size) {
  require(address % size == 0, "a misaligned address in shared memory");
  const bool is_inside = address >= SHARED_START && address + size <= SHARED_START + block->shared_bytes;
  require(is_inside, "an address outside shared memory");
  return block->shared + (is_inside ? address : 0);
}

// All lanes bring their operands, and the last one to come does the work for all.
template <class Operands> static void together(Operands own, void (*work)(Operands *const *)) {
  Warp &all = warp();
  require(!all.meeting.arrived || all.instruction == (void *)work, "a warp's lanes have parted");
  all.instruction = (void *)work;
  all.operands[threadIdx.x % WARP] = &own;
  if (++all.meeting.arrived < WARP) return wait_while(all.meeting.count);
  work((Operands *const *)all.operands);
  all.meeting.arrived = 0;
  all.meeting.count++;
}

static void run_thread() {
  kernel->run(parameters);
  thread().is_done = true;
  block->running--;
  emu_switch(&thread().stack, scheduler);
}

static void start(Block &one, int index, int shared_bytes, bool is_reversed) {
  static char *stacks = (char *)mmap(nullptr, std::size(all_blocks) * MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  one.index = index, one.running = kernel->threads, one.shared_bytes = shared_bytes;
  one.is_reversed = is_reversed;
  one.threads.assign(kernel->threads, {});
  one.warps.assign(kernel->threads / WARP, {});
  for (Meeting &barrier : one.barriers) barrier = {};
  one.memory_barriers.clear();
  one.transfers.clear();
  memset(one.shared, 0xFF, SHARED_START + shared_bytes + CANARY_BYTES);
  for (int n = 0; n < kernel->threads; n++) {
    // Stacks are staggered, or all their tops would share a set of the cache.
    char *top = stacks + (size_t)((&one - all_blocks) * MOST_THREADS + n + 1) * STACK_BYTES - n % WARP * 576;
    void **frame = (void **)top - 8;
    frame[6] = (void *)run_thread;
    one.threads[n].stack = frame;
  }
}

// Gives each warp a turn, and says whether any thread could go on.
static bool step(Block &one) {
  block = &one, blockIdx.x = one.index, emu_shared = one.shared + SHARED_START;
  bool has_moved = false;
  for (int first = 0; first < kernel->threads; first += WARP)
    for (bool moves = true; moves;) {
      moves = false;
      for (int n = first; n < first + WARP && failure.empty(); n++) {
        threadIdx.x = one.is_reversed ? kernel->threads - 1 - n : n;
        Thread &next = thread();
        if (next.is_done || (next.watched && *next.watched == next.seen)) continue;
        has_moved = moves = is_in_fiber = true;
        emu_switch(&scheduler, next.stack);
        is_in_fiber = false;
      }
    }
  if (!has_moved && !one.transfers.empty()) {
    one.transfers.front()();
    one.transfers.pop_front();
    return true;
  }
  if (!one.running) {
    for (Meeting &barrier : one.barriers) require(!barrier.arrived, "a barrier that was left half passed");
    require(one.transfers.empty(), "a block ended before its copies");
    const unsigned char *canary = emu_shared + one.shared_bytes;
    require(*canary == 0xFF && !memcmp(canary, canary + 1, CANARY_BYTES - 1), "a write past shared memory");
  }
  return has_moved;
}

static void run_grid(const Kernel *launched, void **values, int count, int shared_bytes) {
  static int launches;
  kernel = launched, parameters = values, launches++;
  const int resident = cooperating ? cooperating : RESIDENT;
  for (int n = 0; n < resident; n++) blocks[n].running = 0;
  for (int next = 0; failure.empty();) {
    bool is_running = false, has_moved = false;
    for (int place = 0; place < resident; place++) {
      Block &one = blocks[place];
      if (!one.running && next < count) start(one, next, shared_bytes, (next + launches / 3) % 2), next++;
      is_running |= one.running;
      const int turns = &one == blocks ? 1 : HASTE;
      for (int n = 0; n < turns && one.running && failure.empty() && step(one); n++) has_moved = true;
    }
    if (!is_running) return;
    if (failure.empty()) require(has_moved, "a deadlock");
  }
}

// The last launch of a chain runs first. Each of the others runs only once the next waits for it.
static std::vector<std::function<void()>> unfinished;

static void run_chain(const std::vector<std::function<void()>> &chain) {
  unfinished = chain;
  const auto last = unfinished.back();
  unfinished.pop_back();
  last();
  if (failure.empty()) require(unfinished.empty(), "a launch that never waited for the one before");
  unfinished.clear();
}

static void wait_for_launch() {
  if (unfinished.empty()) return;
  auto state = std::tie(blocks, block, scheduler, parameters, kernel, threadIdx, blockIdx, emu_shared, is_in_fiber);
  const auto saved = std::apply([](auto... x) { return std::tuple(x...); }, state);
  blocks += RESIDENT, is_in_fiber = false;
  run_chain(decltype(unfinished)(unfinished));
  state = saved;
  if (!failure.empty()) emu_switch(&thread().stack, scheduler);
}
