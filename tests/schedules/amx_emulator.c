// Preloaded, this runs AMX instructions for a CPU that traps on them, as Intel's manual defines them.
// It ends the process where the hardware would fault. AMX_REFUSED makes the OS refuse permission,
// and C code reads AMX_CPUINFO in place of /proc/cpuinfo.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>

typedef union {
  float real[16];
  int32_t integer[16];
  uint16_t half[32];
  int8_t signed_byte[64];
  uint8_t byte[64];
} Row;

#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))
PER_THREAD Row tiles[8][16];
PER_THREAD uint8_t layout[64];  // Its first byte is 0 while the thread has none.
static int is_permitted;
long products, configured_threads, requests;

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "amx emulator: %s\n", what);
  _Exit(70);
}

long intercept(long, long, long, long, long, long, long) __asm__("syscall");
long intercept(long number, long a, long b, long c, long d, long e, long f) {
  if (number != SYS_arch_prctl || a != 0x1023 || b != 18)
    return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
  requests++;
  return (is_permitted = !getenv("AMX_REFUSED")) - 1;
}

FILE *fopen(const char *path, const char *mode) {
  char *text = getenv("AMX_CPUINFO");
  if (text && !strcmp(path, "/proc/cpuinfo")) return fmemopen(text, strlen(text), "r");
  return ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

// With these two, a test plays another library that uses tiles. They also run on real hardware.
void load_layout(const void *bytes) { __asm__ volatile("ldtilecfg (%0)" ::"r"(bytes) : "memory"); }
void store_layout(void *bytes) { __asm__ volatile("sttilecfg (%0)" ::"r"(bytes) : "memory"); }

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

static float widened(uint16_t half) {
  return flushed((Row){.integer = {(uint32_t)half << 16}}.real[0]);
}

static void multiply(Row *sums, const Row *left, const Row *right, int in_bytes) {
  __atomic_add_fetch(&products, 1, __ATOMIC_RELAXED);
  for (int m = 0; m < 16; m++)
    for (int n = 0; n < 16; n++) {
      float parts[2] = {0, 0};
      for (int k = 0; k < 64 && in_bytes; k++)
        sums[m].integer[n] += left[m].signed_byte[k] * right[k / 4].byte[4 * n + k % 4];
      for (int k = 0; k < 32 && !in_bytes; k++) {
        float term = widened(left[m].half[k]) * widened(right[k / 2].half[2 * n + k % 2]);
        parts[k % 2] = flushed(parts[k % 2] + term);
      }
      if (!in_bytes) sums[m].real[n] = flushed(sums[m].real[n] + (parts[0] + parts[1]));
    }
}

static void configure(const uint8_t *given) {
  require(given[0] <= 1, "an unknown palette");
  __atomic_add_fetch(&configured_threads, given[0] - layout[0], __ATOMIC_RELAXED);
  memset(tiles, 0, sizeof tiles);
  memset(layout, 0, sizeof layout);
  if (given[0]) memcpy(layout, given, sizeof layout);
}

static int has_whole_tiles(void) {
  uint8_t expected[64] = {1};
  for (int tile = 0; tile < 8; tile++) expected[16 + 2 * tile] = 64, expected[48 + tile] = 16;
  return !memcmp(layout, expected, sizeof layout);
}

static void on_illegal_instruction(int signal, siginfo_t *info, void *context) {
  static const int named[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *state = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)state[REG_RIP], *next = code + 5;
  require(code[0] == 0xC4 && (code[1] & 31) == 2, "not a tile instruction");
  int mode = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;
  int third = ~code[2] >> 3 & 15, prefix_and_opcode = (code[2] & 3) << 8 | code[3];
  char *address = NULL;
  int64_t stride = 0;
  if (mode != 3) {
    int base = second;
    if (second == 4) {
      int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : state[named[index]] << (*next >> 6);
      base = *next++ & 7;
    }
    int has_base = mode || base != 5;
    if (mode == 1) address += (int8_t)*next++;
    if (mode == 2 || !has_base) address += *(const int32_t *)next, next += 4;
    address += has_base ? state[named[base | (~code[1] >> 2 & 8)]] : second == 5 ? (greg_t)next : 0;
  }
  state[REG_RIP] = (greg_t)next;
  if (prefix_and_opcode == 0x049)  // `tilerelease` or `ldtilecfg`
    return configure(mode == 3 ? (const uint8_t[64]){0} : (const uint8_t *)address);
  if (prefix_and_opcode == 0x149) return (void)memcpy(address, layout, sizeof layout);
  require(is_permitted, "tiles that are not permitted");
  require(has_whole_tiles(), "a layout other than eight whole tiles");
  switch (prefix_and_opcode) {
    case 0x349:
      memset(tiles[first], 0, sizeof tiles[first]);
      break;
    case 0x34B:
      for (int row = 0; row < 16; row++) memcpy(&tiles[first][row], address + row * stride, 64);
      break;
    case 0x24B:
      for (int row = 0; row < 16; row++) memcpy(address + row * stride, &tiles[first][row], 64);
      break;
    case 0x25C:
    case 0x25E:
      require(first != second && second != third && third != first, "one tile in two roles");
      multiply(tiles[first], tiles[second], tiles[third], code[3] == 0x5E);
      break;
    default:
      require(0, "an unknown instruction");
  }
}

__attribute__((constructor)) static void install(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO}, 0);
}
