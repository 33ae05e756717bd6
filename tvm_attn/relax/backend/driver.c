// Runs a compiled model's plan. It is the start of every model file, so a model keeps the driver
// that it was made for. The loader calls the functions that are not static; they never change.

#include "attend.c"
#include "builds.c"

#include <sys/mman.h>

enum { ADD, SUB, MUL, FLOORDIV, FLOORMOD, MIN, MAX, EQUAL, LESS, LOAD, REQUIRE, ALLOCATE, PAUSE };
enum { CALL = PAUSE + 1, CALL_PACKED, ATTEND, COPY, TRIM };
enum { SLOT_COUNT = 1 };  // as a register
enum { PAGE_BYTES = 4096 };
enum { INTEGER_TYPE = 1, POINTER_TYPE = 4, TENSOR_TYPE = 7 };  // of tvm-ffi
enum { HEAD_WORDS = 3 };                                       // opcode, result, count

typedef struct { void *memory; int64_t bytes; } Slot;

static const char NO_MEMORY[] = "out of memory", TOO_LARGE[] = "a size is too large";

const char *tvm_attn_model_load(Kernel *kernel, const void *table, int64_t bytes) {
  return load_best(kernel, table);
}

// Slots are mapped, because `free` would often keep their memory in the process.
static void release(Slot *slot) {
  if (slot->memory) munmap(slot->memory, slot->bytes);
  *slot = (Slot){NULL, 0};
}

void tvm_attn_model_free(Kernel *kernels, int64_t kernel_count, Slot *slots, int64_t slot_count) {
  for (int64_t n = 0; n < kernel_count; n++)
    if (kernels[n].library) dlclose(kernels[n].library);
  for (int64_t n = 0; n < slot_count; n++) release(&slots[n]);
}

// A slot keeps its memory between runs, with room for a cache to grow.
static const char *allocate(Slot *slot, int64_t bytes, int64_t *address) {
  if (bytes > INT64_MAX / 2) return NO_MEMORY;
  if (bytes >= slot->bytes) {
    release(slot);
    bytes = (bytes + bytes / 8) / PAGE_BYTES * PAGE_BYTES + PAGE_BYTES;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NO_MEMORY;
    madvise(memory, bytes, MADV_HUGEPAGE);
    *slot = (Slot){memory, bytes};
  }
  *address = (intptr_t)slot->memory;
  return NULL;
}

// After a run, the slots keep only so much.
static void trim(Slot *slots, int64_t count) {
  for (int64_t n = 0, kept = 0; n < count; n++) {
    if (kept + slots[n].bytes > KEPT_BYTES) release(&slots[n]);
    kept += slots[n].bytes;
  }
}

// The operands: the target, the source and the bytes. A kept cache is at its target already.
static void copy(const int64_t *x) {
  if (x[0] != x[1] && x[2]) memcpy((void *)x[0], (const void *)x[1], x[2]);
}

// The operands: the result's elements, the work, how many pointers, and then the arguments.
static const char *call(const Kernel *kernel, const Runner *runner, const int64_t *x, int count) {
  if (!x[0]) return NULL;
  const int own = count - 3, all = COMMON_PARAMETERS + own;
  int32_t types[all];
  int64_t memory[sizeof(Call) / sizeof(int64_t) + own];
  memcpy(types, OPERATORS[OP_ATTENTION].types, COMMON_PARAMETERS * sizeof *types);
  for (int n = 0; n < own; n++)
    types[COMMON_PARAMETERS + n] = n < x[2] ? POINTER_TYPE : INTEGER_TYPE;
  Call *call = (Call *)memory;
  *call = (Call){kernel->entry, types, all, kernel->scratch_bytes, NULL,
                 x[1] > SERIAL_WORK ? runner->threads : 1};
  memcpy(call->values, x + 3, own * sizeof *x);
  const int64_t status = tvm_attn_call(call);
  return status < 0 ? NO_MEMORY : status ? "" : NULL;
}

// Each is an address, a rank and a shape. A rank of -1 marks an integer.
static int read_tensors(const int64_t *x, int count, Tensor *tensors) {
  int found = 0;
  for (const int64_t *end = x + count; x < end; x += 2 + (x[1] > 0 ? x[1] : 0))
    tensors[found++] = (Tensor){(char *)x[0], x[1], x + 2};
  return found;
}

static const char *call_packed(const Kernel *kernel, const Runner *runner, const int64_t *x,
                               int words) {
  Tensor tensors[words];
  const int count = read_tensors(x, words, tensors);
  DLTensor described[count];
  Value arguments[count], result = {0, 0, 0};
  for (int n = 0; n < count; n++) {
    described[n] = (DLTensor){
        tensors[n].data, {kDLCPU, 0}, tensors[n].rank, .shape = (int64_t *)tensors[n].shape};
    arguments[n] = tensors[n].rank < 0 ? (Value){INTEGER_TYPE, 0, (intptr_t)tensors[n].data}
                                       : (Value){TENSOR_TYPE, 0, (intptr_t)&described[n]};
  }
  const Call threads = {.threads = runner->threads};
  current_call = &threads;
  const int failed = kernel->entry(NULL, arguments, count, &result);
  current_call = NULL;
  return failed ? NO_MEMORY : NULL;
}

static const char *call_attention(const Kernel *kernel, const Runner *runner, const int64_t *x,
                                  int words) {
  const int site_words = sizeof(Site) / sizeof *x;
  Tensor tensors[MOST_INPUTS + 1];
  const int count = read_tensors(x + site_words, words - site_words, tensors);
  Runner own = *runner;
  own.kernel = kernel;
  return attend((const Site *)x, &own, tensors, &tensors[count - 1]);
}

static const char *divide(int64_t a, int64_t b, int wants_remainder, int64_t *result) {
  if (!b) return "a size is divided by 0";
  if (a == INT64_MIN) return TOO_LARGE;
  const int64_t quotient = a / b - (a % b && (a < 0) != (b < 0));
  *result = wants_remainder ? a - quotient * b : quotient;
  return NULL;
}

static const char *execute(int64_t opcode, const int64_t *x, int count, int64_t *result,
                           const Kernel *kernels, Slot *slots, const Runner *runner) {
  switch (opcode) {
    case ADD: return __builtin_add_overflow(x[0], x[1], result) ? TOO_LARGE : NULL;
    case SUB: return __builtin_sub_overflow(x[0], x[1], result) ? TOO_LARGE : NULL;
    case MUL: return __builtin_mul_overflow(x[0], x[1], result) ? TOO_LARGE : NULL;
    case FLOORDIV: case FLOORMOD: return divide(x[0], x[1], opcode == FLOORMOD, result);
    case MIN: *result = x[0] < x[1] ? x[0] : x[1]; return NULL;
    case MAX: *result = x[0] > x[1] ? x[0] : x[1]; return NULL;
    case EQUAL: *result = x[0] == x[1]; return NULL;
    case LESS: *result = x[0] < x[1]; return NULL;
    case LOAD: *result = ((const int64_t *)x[0])[x[1]]; return NULL;
    case REQUIRE: return x[0] ? NULL : "";
    case ALLOCATE: return allocate(&slots[x[0]], x[1], result);
    case CALL: return call(&kernels[x[0]], runner, x + 1, count - 1);
    case CALL_PACKED: return call_packed(&kernels[x[0]], runner, x + 1, count - 1);
    case ATTEND: return call_attention(&kernels[x[0]], runner, x + 1, count - 1);
    case COPY: copy(x); return NULL;
    case TRIM: trim(slots, x[0]); return NULL;
    default: return NULL;  // at a PAUSE, the caller has put an output's address into the result
  }
}

// Runs from `*position` up to `stop`. After a failure, `*position` is its instruction.
const char *tvm_attn_model_run(const int64_t *plan, int64_t *position, int64_t stop,
                               int64_t *registers, const Kernel *kernels, Slot *slots,
                               int64_t threads) {
  // Not PyTorch's threads: a model has hundreds of calls, and OpenMP waits for a busy core in each.
  const Runner runner = {&CPU, .threads = threads, .device = {kDLCPU, 0}};
  while (*position < stop) {
    const int64_t *words = plan + *position;
    const int count = words[2];
    int64_t x[count];
    for (int n = 0; n < count; n++) x[n] = registers[words[HEAD_WORDS + n]];
    int64_t *result = &registers[words[1]];
    const char *failure = execute(words[0], x, count, result, kernels, slots, &runner);
    if (failure) {
      trim(slots, registers[SLOT_COUNT]);
      return failure;
    }
    *position += HEAD_WORDS + count;
  }
  return NULL;
}
