// The host's side of a CUDA kernel: finds the driver, loads the code and follows `tvm_attn_plan`.
// The build defines NAMES, the device's functions, and IMAGE, the file of their code.

#include <dlfcn.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdint.h>
#include <string.h>

enum { MOST_DEVICES = 64, MOST_VALUES = 160, WORKERS_PER_MULTIPROCESSOR = 2, HEADER_BYTES = 256 };
// Errors, as the driver numbers them.
enum { INVALID_VALUE = 1, NO_DRIVER = 34, INVALID_DEVICE = 101, MISALIGNED = 716 };
enum { MULTIPROCESSOR_COUNT = 16, MOST_DYNAMIC_SHARED_BYTES = 8 };
enum { MAP_OF_16_BITS = 1, SWIZZLE_128_BYTES = 3, PROMOTE_128_BYTES = 2 };
// The places of the caller's first arguments, and of those that the device gets for them.
enum { DEVICE, MEMORY_BYTES, STREAM, MEMORY, GIVEN_STATUS, REPORT, CALLER_COMMON };
enum { THREADS, SHARED_BYTES, WORKSPACE, SHARED, STATUS, DEVICE_COMMON };

typedef struct { int32_t type, padding; int64_t bits; } Value;

extern const char image[] __attribute__((visibility("hidden")));
__asm__(".section .rodata\n.balign 64\nimage: .incbin \"" IMAGE "\"\n.text");
static const char *const names[] = {NAMES};
enum { FUNCTIONS = sizeof names / sizeof *names };

#define DRIVER(F) \
  F(cuInit, unsigned) \
  F(cuDeviceGet, int *, int) \
  F(cuDeviceGetAttribute, int *, int, int) \
  F(cuDevicePrimaryCtxRetain, void **, int) \
  F(cuCtxPushCurrent_v2, void *) \
  F(cuCtxPopCurrent_v2, void **) \
  F(cuModuleLoadData, void **, const void *) \
  F(cuModuleGetFunction, void **, void *, const char *) \
  F(cuFuncSetAttribute, void *, int, int) \
  F(cuMemsetD8Async, int64_t, unsigned char, size_t, void *) \
  F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **) \
  F(cuTensorMapEncodeTiled, void *, int, unsigned, void *, const uint64_t *, const uint64_t *, \
    const uint32_t *, const uint32_t *, int, int, int, int)
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
#define FIND(name, ...) if (!(name = dlsym(driver, #name))) return NO_DRIVER;
#define TRY(call) do { int error = (call); if (error) return error; } while (0)
DRIVER(DECLARE)

typedef struct {
  void *context, *functions[FUNCTIONS];
  int workers;
  _Atomic int shared_bytes[FUNCTIONS];
} Device;

typedef struct {
  alignas(64) char maps[2][128];
  int64_t values[MOST_VALUES], needed;
  const Value *args;
  Device *device;
  int count, error;
} Call;

static _Thread_local Call *call;
int tvm_attn_plan(const int64_t *values);

static int load(Device *device, int index) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *module, *popped;
  if (!driver) return NO_DRIVER;
  DRIVER(FIND)
  int handle, multiprocessors;
  TRY(cuInit(0));
  TRY(cuDeviceGet(&handle, index));
  TRY(cuDeviceGetAttribute(&multiprocessors, MULTIPROCESSOR_COUNT, handle));
  TRY(cuDevicePrimaryCtxRetain(&device->context, handle));
  TRY(cuCtxPushCurrent_v2(device->context));
  int error = cuModuleLoadData(&module, image);
  for (int n = 0; n < FUNCTIONS && !error; n++)
    error = cuModuleGetFunction(&device->functions[n], module, names[n]);
  cuCtxPopCurrent_v2(&popped);
  if (!error) device->workers = multiprocessors * WORKERS_PER_MULTIPROCESSOR;
  return error;
}

static int run(void) {
  static Device devices[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const uint64_t index = call->args[DEVICE].bits;
  if (index >= MOST_DEVICES) return INVALID_DEVICE;
  Device *device = call->device = &devices[index];
  pthread_mutex_lock(&lock);
  int error = device->workers ? 0 : load(device, (int)index);
  pthread_mutex_unlock(&lock);
  TRY(error);
  call->values[THREADS] = device->workers;
  TRY(cuCtxPushCurrent_v2(device->context));
  tvm_attn_plan(call->values);
  void *popped;
  cuCtxPopCurrent_v2(&popped);
  return call->error;
}

// The result is 0 once all is launched. Otherwise it is the bytes of memory that the call needs,
// or minus the driver's error.
__attribute__((visibility("default")))
int __tvm_ffi_main(void *self, const Value *args, int32_t count, Value *result) {
  (void)self;
  Call own = {.args = args, .count = count - CALLER_COMMON + DEVICE_COMMON};
  call = &own;
  int error = count == ARGUMENTS ? 0 : INVALID_VALUE;
  for (int n = CALLER_COMMON; n < count && !error; n++)
    own.values[n - CALLER_COMMON + DEVICE_COMMON] = args[n].bits;
  if (!error) error = run();
  *result = (Value){1, 0, error ? -error : own.needed};
  return 0;
}

// Not 0 if the call cannot go on.
int tvm_attn_host_reserve(int64_t workspace_bytes, int64_t shared_bytes) {
  const Value *args = call->args;
  const int64_t memory = args[MEMORY].bits, start = (workspace_bytes + 255) / 256 * 256;
  if (start + shared_bytes > args[MEMORY_BYTES].bits) return call->needed = start + shared_bytes, 1;
  call->values[SHARED_BYTES] = shared_bytes;
  call->values[WORKSPACE] = memory;
  call->values[SHARED] = memory + start;
  call->values[STATUS] = args[GIVEN_STATUS].bits ? args[GIVEN_STATUS].bits : memory;
  if (start) call->error = cuMemsetD8Async(memory, 0, HEADER_BYTES, (void *)args[STREAM].bits);
  return call->error;
}

// `bits` are those of an operand's address and of its strides in bytes.
int tvm_attn_host_require_aligned(int64_t bits) {
  if (bits % 16) call->error = MISALIGNED;
  return 0;
}

// The copy engine's view of K or V, in boxes of 64 columns. An axis that broadcasts has size 1.
int tvm_attn_host_map(int64_t n, void *address, int64_t rows, int64_t width, int64_t tokens,
                      int64_t heads, int64_t batch, int64_t by_token, int64_t by_head,
                      int64_t by_sequence) {
  const uint64_t sizes[] = {width, by_token ? tokens : 1, by_head ? heads : 1, by_sequence ? batch : 1};
  const uint64_t strides[] = {by_token ? by_token : 16, by_head ? by_head : 16, by_sequence ? by_sequence : 16};
  const uint32_t box[] = {64, rows, 1, 1}, steps[] = {1, 1, 1, 1};
  if (!by_token && tokens > 1) call->error = INVALID_VALUE;
  if (tokens && batch && !call->error)
    call->error = cuTensorMapEncodeTiled(call->maps[n], MAP_OF_16_BITS, 4, address, sizes, strides,
                                         box, steps, 0, SWIZZLE_128_BYTES, PROMOTE_128_BYTES, 0);
  return 0;
}

int tvm_attn_host_launch(int64_t n, int64_t blocks, int64_t threads, int64_t shared_bytes) {
  if (blocks > INT32_MAX) call->error = INVALID_VALUE;
  if (blocks <= 0 || call->error) return 0;
  Device *device = call->device;
  if (device->shared_bytes[n] < shared_bytes) {
    call->error = cuFuncSetAttribute(device->functions[n], MOST_DYNAMIC_SHARED_BYTES, shared_bytes);
    if (call->error) return 0;
    device->shared_bytes[n] = shared_bytes;
  }
  void *parameters[MOST_VALUES + 4], *more[] = {
      (void *)&call->args[REPORT].bits, &blocks, call->maps[0], call->maps[1]};
  for (int m = 0; m < call->count; m++) parameters[m] = &call->values[m];
  memcpy(parameters + call->count, more, sizeof more);
  call->error = cuLaunchKernel(device->functions[n], blocks, 1, 1, threads, 1, 1, shared_bytes,
                               (void *)call->args[STREAM].bits, parameters, NULL);
  return 0;
}
