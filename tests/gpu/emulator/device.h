// The part of CUDA C++ that the generated kernels use. It includes little, to compile quickly.
#include "models.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ static inline
#define __launch_bounds__(...)
#define NULL nullptr
#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using half = _Float16;

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(exp2) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(floor) UNARY(fabs) UNARY(erf)
UNARY(sin) UNARY(cos) BINARY(pow) BINARY(fmod)

// As on a GPU, a NaN loses.
template <class T> static inline T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> static inline T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T> static inline T atomicAdd(T *address, T value) {
  T old = *address;
  *address += value;
  return old;
}
static inline half __float2half_rn(float value) { return value; }

static inline void __syncthreads() { emu_barrier(0, 0, 0); }
static inline int __syncthreads_or(int vote) { return emu_barrier(0, 0, vote); }
static inline void __syncwarp() { emu_sync_warp(); }
static inline int __any_sync(uint, int vote) { return emu_any(vote); }
static inline uint64_t __cvta_generic_to_shared(const void *x) { return emu_shared_address(x); }

namespace cooperative_groups {
struct this_grid { void sync() { emu_grid_barrier(); } };
}

template <class T> static inline T __shfl_sync(uint, T value, int lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emu_shuffle(bits, lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T> static inline T __shfl_xor_sync(uint mask, T value, int flipped) {
  return __shfl_sync(mask, value, (threadIdx.x & 31) ^ flipped);
}

static inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }

// As on a GPU, the inverse is rounded before it multiplies.
static inline float divide_roughly(float a, float b) {
  const float inverse = 1 / b;
  return __builtin_isnormal(inverse) ? a * inverse : a / b;
}

static inline uint pick_bytes(uint low, uint high, uint selector) {
  uint picked = 0;
  for (int n = 0; n < 4; n++) picked |= (uchar)(((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * n & 7)) << 8 * n;
  return picked;
}

template <int N> static inline void load_words(void *(&into)[N], const void *address) {
  if ((uintptr_t)address % (4 * N)) __builtin_trap();
  for (int n = 0; n < N; n++) *(uint *)into[n] = ((const uint *)address)[n];
}
template <int N> static inline void store_words(const void *address, void *(&from)[N]) {
  if ((uintptr_t)address % (4 * N)) __builtin_trap();
  for (int n = 0; n < N; n++) ((uint *)address)[n] = *(uint *)from[n];
}

static inline int dot_bytes(uint a, int b) {
  int sum = 0;
  for (int n = 0; n < 32; n += 8) sum += (int)(uchar)(a >> n) * (signed char)(b >> n);
  return sum;
}

// With the left factor in shared memory, and in registers.
template <int N>
static inline void wgmma(bool is_bfloat, void *(&sums)[N], uint64_t a, uint64_t b, bool adds,
                         int scale_a, int scale_b, int transposes_a, int transposes_b) {
  if (scale_a != 1 || scale_b != 1 || transposes_a) __builtin_trap();
  emu_wgmma(sums, N, nullptr, a, b, adds, transposes_b, is_bfloat);
}
template <int N>
static inline void wgmma(bool is_bfloat, void *(&sums)[N], void *(&a)[4], uint64_t b, bool adds,
                         int scale_a, int scale_b, int transposes_b) {
  if (scale_a != 1 || scale_b != 1) __builtin_trap();
  emu_wgmma(sums, N, a, 0, b, adds, transposes_b, is_bfloat);
}

template <int... N> struct Numbers {};
template <class... T, int... N>
static inline void call_with(void (*kernel)(T...), void **values, Numbers<N...>) {
  kernel(*(T *)values[N]...);
}
template <auto kernel, class... T> static Kernel describe(void (*)(T...), int threads) {
  static const int sizes[] = {sizeof(T)...};
  auto run = [](void **values) { call_with(kernel, values, Numbers<__integer_pack((int)sizeof...(T))...>()); };
  return {run, threads, sizeof...(T), sizes};
}
#define EMU_KERNEL(name, threads) \
  extern "C" { Kernel name##_described = describe<name>(name, threads); }
