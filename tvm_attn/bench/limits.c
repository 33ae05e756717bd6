// Loops that do nothing but multiply-add, or read. Each returns the operations or bytes done.

#include <stdint.h>

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t Words __attribute__((vector_size(VECTOR_BYTES), aligned(8)));
typedef int32_t Sums __attribute__((vector_size(VECTOR_BYTES)));
enum { CHAINS = 12, STEPS = 1 << 21, LANES = VECTOR_BYTES / 4 };

// One loop that is not unrolled would keep the sums in memory.
#define EACH_CHAIN _Pragma("GCC unroll 12") for (int n = 0; n < CHAINS; n++)

volatile float floats_in = 1e-3f;  // so that the compiler cannot fold the loops away
volatile Floats floats_out;
volatile Sums sums_out;
volatile int64_t words_out;

#ifdef TILES
// Four tiles of sums from two of each operand. The caller has the permission to use them.
#define FOUR_TILES(instruction, terms)                                                 \
  _Alignas(64) static const uint8_t layout[64] = {                                     \
      1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, [48 ... 55] = 16}; \
  __asm__ volatile("ldtilecfg %0" ::"m"(layout));                                      \
  for (int step = 0; step < STEPS / 16; step++)                                        \
    __asm__ volatile(instruction " %tmm6, %tmm4, %tmm0;" instruction " %tmm7, %tmm4, %tmm1;" \
                     instruction " %tmm6, %tmm5, %tmm2;" instruction " %tmm7, %tmm5, %tmm3"); \
  __asm__ volatile("tilerelease");                                                     \
  return 2.0 * 16 * 16 * terms * 4 * (STEPS / 16)
#endif

double multiply_add(void) {
#if defined(TILES) && defined(BF16_DOT)
  FOUR_TILES("tdpbf16ps", 32);
#endif
  Floats factor = (Floats){0} + floats_in, sums[CHAINS];
  EACH_CHAIN sums[n] = (Floats){0} + floats_in;
  for (int step = 0; step < STEPS; step++) {
    EACH_CHAIN
#ifdef BF16_DOT
      __asm__("vdpbf16ps %1, %1, %0" : "+v"(sums[n]) : "v"(factor));
#else
      sums[n] = sums[n] * factor + factor;
#endif
  }
  EACH_CHAIN floats_out = sums[n];
#ifdef BF16_DOT
  return 4.0 * LANES * CHAINS * STEPS;
#else
  return 2.0 * LANES * CHAINS * STEPS;
#endif
}

// The exact product of 8-bit integers: four to a lane with VNNI, and otherwise two.
double multiply_add_integers(void) {
#ifdef TILES
  FOUR_TILES("tdpbsud", 64);
#endif
  Sums factor = (Sums){0} + (int32_t)words_out, sums[CHAINS] = {0}, term = factor;
  for (int step = 0; step < STEPS; step++) {
    EACH_CHAIN {
#if defined(BYTE_DOT) && VECTOR_BYTES == 32  // Without the prefix, it is AVX-512's instruction.
      __asm__ volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sums[n]) : "x"(term));
#elif defined(BYTE_DOT)
      __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[n]) : "v"(term));
#elif VECTOR_BYTES > 16
      __asm__ volatile("vpmaddwd %1, %1, %0" : "=x"(term) : "x"(factor));
      sums[n] += term;
#elif defined(__x86_64__)
      __asm__ volatile("movdqa %1, %0; pmaddwd %1, %0" : "=&x"(term) : "x"(factor));
      sums[n] += term;
#else
      sums[n] += (sums[n] >> 16) * factor + (sums[n] & 0xFFFF) * term;
#endif
    }
  }
  EACH_CHAIN sums_out = sums[n];
#ifdef BYTE_DOT
  return 8.0 * LANES * CHAINS * STEPS;
#else
  return 4.0 * LANES * CHAINS * STEPS;
#endif
}

// Which number of streams, and how early a prefetch, reads fastest depends on the CPU.
double read_all(const Words *memory, int64_t bytes, int streams, int bytes_ahead) {
  enum { LINE = 64 / VECTOR_BYTES };
  int64_t count = bytes / 64 / streams * LINE;
  Words sum = {0};
  for (int64_t n = 0; n < count; n += LINE)
    for (int stream = 0; stream < streams; stream++) {
      const Words *line = memory + stream * count + n;
      if (bytes_ahead) __builtin_prefetch((const char *)line + bytes_ahead, 0, 2);
      for (int part = 0; part < LINE; part++) sum ^= line[part];
    }
  for (int lane = 0; lane < VECTOR_BYTES / 8; lane++) words_out ^= sum[lane];
  return (double)count * streams * VECTOR_BYTES;
}
