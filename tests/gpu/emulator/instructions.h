// Models of the instructions. Every layout is written as CUTLASS gives it, in the header named.
#pragma once
#include "blocks.h"

// A CuTe layout, flattened: the index's digits in the bases `shape`, times `strides`.
struct Layout {
  std::vector<int> offsets;
  Layout(std::vector<int> shape, std::vector<int> strides) : offsets{0} {
    for (size_t axis = 0; axis < shape.size(); axis++) {
      const size_t before = offsets.size();
      for (int n = 1; n < shape[axis]; n++)
        for (size_t m = 0; m < before; m++) offsets.push_back(offsets[m] + n * strides[axis]);
    }
  }
  int operator()(int lane, int value) const { return offsets[lane + WARP * value]; }
};

// mma_traits_sm80.hpp, from a lane and a value to a column-major place. Each warp of a `wgmma`
// holds its 16 rows in the same way (mma_traits_sm90_gmma.hpp).
static const Layout A({4, 8, 2, 2, 2}, {32, 1, 16, 8, 128});
static const Layout B({4, 8, 2, 2}, {16, 1, 8, 64});
static const Layout C({4, 8, 2, 2}, {32, 1, 16, 8});
static const Layout A_BYTES({4, 8, 4, 2, 2}, {64, 1, 16, 8, 256});
static const Layout B_BYTES({4, 8, 4, 2}, {32, 1, 8, 128});
// copy_traits_sm75.hpp, in units of 16 bits: to the element of the 32 rows that the lanes point to.
static const Layout LOADED({32, 2, 4}, {2, 1, 64});
static const Layout TRANSPOSED({4, 8, 2, 4}, {16, 1, 8, 64});

static uint32_t swizzle(uint32_t address) { return address ^ (address >> 3 & 0x70); }  // Swizzle<3,4,3>

static float widen(uint16_t bits, bool is_bfloat) {
  const uint32_t word = bits << 16;
  return is_bfloat ? *(const float *)&word : *(const _Float16 *)&bits;
}

static float half_of(void **registers, int n, bool is_bfloat) {
  return widen(((uint16_t *)registers[n / 2])[n % 2], is_bfloat);
}

// sums[column][row] += b[term][column] * a[term][row]
static void multiply(float *__restrict sums, const float *a, const float *b, int columns) {
  typedef float Rows __attribute__((vector_size(32), aligned(4)));
  for (int column = 0; column < columns; column++) {
    Rows *both = (Rows *)(sums + column * 16), upper = both[0], lower = both[1];
    for (int term = 0; term < 16; term++) {
      upper += b[term * columns + column] * ((const Rows *)a)[2 * term];
      lower += b[term * columns + column] * ((const Rows *)a)[2 * term + 1];
    }
    both[0] = upper, both[1] = lower;
  }
}

// 16 terms of a factor in shared memory, as factor[term][row]. It has the 128-byte swizzle, and is
// dense along its rows if it is transposed (`make_gmma_desc`, and mma_sm90_desc.hpp).
static void read_factor(float *factor, uint64_t descriptor, bool is_transposed, int first, int rows, bool is_bfloat) {
  const auto field = [&](int first_bit) { return 16 * (uint32_t)(descriptor >> first_bit & 0x3FFF); };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  for (int term = 0; term < 16; term += is_transposed ? 1 : 8)
    for (int row = first; row < first + rows; row += is_transposed ? 8 : 1) {
      const uint32_t offset = is_transposed ? row % 64 * 2 + row / 64 * leading + term % 8 * 128 + term / 8 * stride
                                            : row % 8 * 128 + row / 8 * stride + term * 2;
      const uint16_t *chunk = (uint16_t *)shared_at(swizzle(start + offset), 16);
      for (int n = 0; n < 8; n++)
        factor[term * rows + row - first + n * (is_transposed ? 1 : rows)] = widen(chunk[n], is_bfloat);
    }
}

static void complete(MemoryBarrier &barrier, int arrivals, int bytes) {
  barrier.missing -= arrivals, barrier.bytes += bytes;
  require(barrier.missing >= 0, "too many arrivals at a barrier");
  if (!barrier.missing && !barrier.bytes) barrier.missing = barrier.count, barrier.phase++;
}

static MemoryBarrier &memory_barrier(uint32_t address) {
  require(block->memory_barriers.count(address), "a barrier that was not set up");
  return block->memory_barriers[address];
}

enum { MOST_POLLS = 64 };  // a thread that asks more often with no release in between is spinning
struct TensorMap { const char *start; uint64_t sizes[4], strides[4]; uint32_t rows; };

extern "C" {

int emu_barrier(int number, int threads, int vote) {
  Meeting &meeting = block->barriers[number];
  meeting.votes |= vote != 0;
  if (++meeting.arrived < (threads ? threads : kernel->threads)) wait_while(meeting.count);
  else meeting = {0, 0, meeting.votes, meeting.count + 1};
  return meeting.result;
}

void emu_pass_barrier(int number, int threads) {
  Meeting &meeting = block->barriers[number];
  if (++meeting.arrived == threads) meeting = {0, 0, 0, meeting.count + 1};
}

void emu_sync_warp() { together<int>(0, [](int *const *) {}); }

uint64_t emu_shuffle(uint64_t value, int lane) {
  struct Operands { uint64_t value, *result; int lane; };
  uint64_t result;
  together<Operands>({value, &result, lane % WARP}, [](Operands *const *all) {
    for (int n = 0; n < WARP; n++) *all[n]->result = all[all[n]->lane]->value;
  });
  return result;
}

bool emu_any(bool vote) {
  together<bool *>(&vote, [](bool **const *all) {
    bool found = false;
    for (int n = 0; n < WARP; n++) found |= **all[n];
    for (int n = 0; n < WARP; n++) **all[n] = found;
  });
  return vote;
}

uint32_t emu_shared_address(const void *pointer) { return (const unsigned char *)pointer - block->shared; }

unsigned char *emu_shared_at(uint32_t address, int size) { return shared_at(address, size); }

int64_t emu_acquire(const void *address) {
  Thread &own = thread();
  own.polls = own.releases_seen == releases ? own.polls + 1 : 0;
  if (own.polls > MOST_POLLS) wait_while(releases);
  own.releases_seen = releases;
  return *(const int64_t *)address;
}

void emu_release(const void *address, int64_t value) { *(int64_t *)address = value, releases++; }

uint32_t emu_narrow(float value, bool is_bfloat) {
  const uint32_t bits = *(uint32_t *)&value;
  const _Float16 half = value;
  if (value != value) return 0x7FFF;
  return is_bfloat ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : *(const uint16_t *)&half;
}

uint32_t emu_logic(uint32_t a, uint32_t b, uint32_t c, int table) {
  uint32_t result = 0;
  for (int n = 0; n < 8; n++)
    if (table >> n & 1) result |= (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
  return result;
}

uint32_t emu_fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [=](int first) {
    return emu_narrow(widen(a >> first, true) * widen(b >> first, true) + widen(c >> first, true), true) << first;
  };
  return half(0) | half(16);
}

void emu_grid_barrier() {
  require(cooperating, "a barrier for the grid in a launch that is not cooperative");
  if (++grid_meeting.arrived < cooperating * kernel->threads) wait_while(grid_meeting.count);
  else grid_meeting.arrived = 0, grid_meeting.count++;
}

void emu_wait_for_launch() { wait_for_launch(); }

void emu_load(void **into, const void *address) {
  require((uintptr_t)address % 16 == 0, "a misaligned load");
  for (int n = 0; n < 4; n++) *(uint32_t *)into[n] = ((const uint32_t *)address)[n];
}

void emu_store(const void *address, void **from) {
  require((uintptr_t)address % 16 == 0, "a misaligned store");
  for (int n = 0; n < 4; n++) ((uint32_t *)address)[n] = *(uint32_t *)from[n];
}

uint32_t *emu_shared_word(uint32_t address) { return (uint32_t *)shared_at(address, 4); }

void emu_store_shared(uint32_t address, void **from) {
  for (int n = 0; n < 4; n++) ((uint32_t *)shared_at(address, 16))[n] = *(uint32_t *)from[n];
}

void emu_copy(uint32_t address, const void *source, int size, uint32_t source_size) {
  require(size == 16 && (uintptr_t)source % 16 == 0, "a misaligned copy");
  unsigned char *target = shared_at(address, 16);
  memset(target, 0xFF, 16);
  if (source_size) thread().copies.work.push_back([=] { memcpy(target, source, 16); });
  else thread().copies.work.push_back([=] { memset(target, 0, 16); });
}

void emu_commit(bool is_wgmma) {
  if (is_wgmma) together<int>(0, [](int *const *) { warp().products.commit(); });
  else thread().copies.commit();
}

void emu_wait(bool is_wgmma, int running) {
  if (is_wgmma) together<int>(running, [](int *const *all) { warp().products.finish(**all); });
  else thread().copies.finish(running);
}

void emu_ldmatrix(void **into, uint32_t address, bool transposes) {
  struct Operands { void **into; const uint16_t *row; bool transposes; };
  together<Operands>({into, (uint16_t *)shared_at(address, 16), transposes}, [](Operands *const *all) {
    const Layout &layout = all[0]->transposes ? TRANSPOSED : LOADED;
    for (int lane = 0; lane < WARP; lane++)
      for (int n = 0; n < 8; n++) {
        const unsigned place = layout(lane, n);
        ((uint16_t *)all[lane]->into[n / 2])[n % 2] = all[place / 8]->row[place % 8];
      }
  });
}

void emu_mma(void **d, void **a, void **b, void **c, bool is_bfloat) {
  struct Operands { void **d, **a, **b, **c; bool is_bfloat; };
  together<Operands>({d, a, b, c, is_bfloat}, [](Operands *const *all) {
    float left[256], right[128], sums[128];
    for (int lane = 0; lane < WARP; lane++) {
      const Operands &own = *all[lane];
      for (int n = 0; n < 8; n++) left[A(lane, n)] = half_of(own.a, n, own.is_bfloat);
      for (int n = 0; n < 4; n++) right[B(lane, n)] = half_of(own.b, n, own.is_bfloat);
      for (int n = 0; n < 4; n++) sums[C(lane, n)] = *(float *)own.c[n];
    }
    multiply(sums, left, right, 8);
    for (int lane = 0; lane < WARP; lane++)
      for (int n = 0; n < 4; n++) *(float *)all[lane]->d[n] = sums[C(lane, n)];
  });
}

void emu_mma_bytes(void **d, void **a, void **b, void **c, bool is_a_signed, bool is_b_signed) {
  struct Operands { void **d, **a, **b, **c; bool is_a_signed, is_b_signed; };
  together<Operands>({d, a, b, c, is_a_signed, is_b_signed}, [](Operands *const *all) {
    const auto byte_of = [](void **registers, int n, bool is_signed) {
      const uint8_t bits = ((uint8_t *)registers[n / 4])[n % 4];
      return is_signed ? (float)(int8_t)bits : bits;
    };
    float left[512], right[256], sums[128] = {};  // Floats hold a sum of 32 such products exactly.
    for (int lane = 0; lane < WARP; lane++) {
      const Operands &own = *all[lane];
      for (int n = 0; n < 16; n++) left[A_BYTES(lane, n)] = byte_of(own.a, n, own.is_a_signed);
      for (int n = 0; n < 8; n++) right[B_BYTES(lane, n)] = byte_of(own.b, n, own.is_b_signed);
    }
    for (int half = 0; half < 2; half++) multiply(sums, left + 256 * half, right + 128 * half, 8);
    for (int lane = 0; lane < WARP; lane++)
      for (int n = 0; n < 4; n++) *(uint32_t *)all[lane]->d[n] = *(uint32_t *)all[lane]->c[n] + (int)sums[C(lane, n)];
  });
}

// Reads shared memory, and touches the sums, only when the warp waits for it.
void emu_wgmma(void **sums, int count, void **a, uint64_t of_a, uint64_t of_b, bool adds,
               bool is_transposed, bool is_bfloat) {
  struct Operands { void **sums, **a; int count; uint64_t of_a, of_b; bool adds, is_transposed, is_bfloat; };
  require(of_b >> 49 == 1 << 13 && (a || of_a >> 49 == 1 << 13), "a descriptor of another swizzle");
  together<Operands>({sums, a, count, of_a, of_b, adds, is_transposed, is_bfloat}, [](Operands *const *all) {
    const Operands one = *all[0];
    const int first_row = threadIdx.x / WARP % 4 * 16, columns = 2 * one.count;
    std::vector<float> left(256);
    std::vector<float *> registers(16 * columns);
    for (int lane = 0; lane < WARP; lane++) {
      for (int n = 0; n < 8 && one.a; n++) left[A(lane, n)] = half_of(all[lane]->a, n, one.is_bfloat);
      for (int n = 0; n < one.count; n++) registers[C(lane, n % 4) + n / 4 * 128] = (float *)all[lane]->sums[n];
    }
    warp().products.work.push_back([=]() mutable {
      float right[16 * 256], sums[16 * 256];
      if (!one.a) read_factor(left.data(), one.of_a, false, first_row, 16, one.is_bfloat);
      read_factor(right, one.of_b, one.is_transposed, 0, columns, one.is_bfloat);
      for (int n = 0; n < 16 * columns; n++) sums[n] = one.adds ? *registers[n] : 0;
      multiply(sums, left.data(), right, columns);
      for (int n = 0; n < 16 * columns; n++) *registers[n] = sums[n];
    });
  });
}

void emu_barrier_init(uint32_t address, int count) {
  shared_at(address, 8);
  block->memory_barriers[address] = {count, count, 0, 0};
}

void emu_arrive(uint32_t address, int expected_bytes) { complete(memory_barrier(address), 1, expected_bytes); }

bool emu_try_wait(uint32_t address, int parity) {
  const long &phase = memory_barrier(address).phase;
  if (phase % 2 == parity) wait_while(phase);
  return phase % 2 != parity;
}

void emu_bulk_copy(uint32_t address, const void *source, uint32_t size, uint32_t barrier) {
  require(size % 16 == 0 && (uintptr_t)source % 16 == 0, "a misaligned copy");
  for (uint32_t n = 0; n < size; n += 16) memset(shared_at(address + n, 16), 0xFF, 16);
  const auto transfer = [=, &completed = memory_barrier(barrier)] {
    memcpy(block->shared + address, source, size);
    complete(completed, 0, -(int)size);
  };
  if (block->is_reversed) transfer();
  else block->transfers.push_back(transfer);
}

void emu_tma(uint32_t address, const void *encoded, void **coordinates, uint32_t barrier) {
  const TensorMap map = *(const TensorMap *)encoded;
  require(address % 1024 == 0 && map.rows, "a misaligned tile, or no tensor map");
  std::vector<uint64_t> first;
  for (int n = 0; n < 4; n++) first.push_back(*(int32_t *)coordinates[n]);
  for (uint32_t n = 0; n < map.rows * 128; n += 16) memset(shared_at(address + n, 16), 0xFF, 16);
  const auto transfer = [=, &completed = memory_barrier(barrier)] {
    for (uint32_t n = 0; n < map.rows * 64; n++) {
      const uint64_t place[] = {first[0] + n % 64, first[1] + n / 64, first[2], first[3]};
      const char *source = map.start;
      bool is_inside = true;
      for (int axis = 0; axis < 4; axis++)
        is_inside &= place[axis] < map.sizes[axis], source += place[axis] * map.strides[axis];
      *(uint16_t *)(block->shared + swizzle(address + 2 * n)) = is_inside ? *(const uint16_t *)source : 0;
    }
    complete(completed, 0, -(int)map.rows * 128);
  };
  if (block->is_reversed) transfer();
  else block->transfers.push_back(transfer);
}
}
