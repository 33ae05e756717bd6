// The host's side of a CUDA kernel, which loads its code and follows `tvm_attn_plan`.
// The build puts `cuda_driver.h` before this file. It defines NAMES (the device's functions), IMAGE
// (the file of their code) and TYPES (a code for each parameter). `guard.c` checks the arguments.

#include <pthread.h>
#include <stdalign.h>
#include <string.h>

enum { MOST_VALUES = 160 };
// The device's code gets these arguments in place of the caller's first CUDA_COMMON.
enum { THREADS, SHARED_BYTES, WORKSPACE, SHARED, STATUS, DEVICE_COMMON };
_Static_assert(sizeof (int8_t[]){TYPES} - CUDA_COMMON + DEVICE_COMMON + MOST_PASSED <= MOST_VALUES,
               "MOST_VALUES has no room for this kernel's arguments");

typedef struct { int32_t type, padding; int64_t bits; } Value;
// These are the driver's `CUlaunchAttribute` and `CUlaunchConfig`.
typedef struct { int32_t id, padding; int64_t value[8]; } LaunchAttribute;
typedef struct {
  uint32_t blocks[3], threads[3], shared_bytes;
  void *stream;
  const LaunchAttribute *attributes;
  uint32_t attribute_count;
} LaunchConfig;

extern const char image[] __attribute__((visibility("hidden")));
__asm__(".section .rodata\n.balign 64\nimage: .incbin \"" IMAGE "\"\n.text");
static const char *const names[] = {NAMES};
enum { FUNCTIONS = sizeof names / sizeof *names };

typedef struct {
  void *context, *functions[FUNCTIONS];
  int workers, can_overlap;
  _Atomic int shared_bytes[FUNCTIONS];
} Device;

typedef struct {
  alignas(64) char maps[2][128];
  int64_t values[MOST_VALUES], needed;
  const Value *args;
  Device *device;
  int count, passed, error, has_launched;
} Call;

static _Thread_local Call *call;
int tvm_attn_plan(const int64_t *values);

static int load(Device *device, int index) {
  int handle, multiprocessors, version;
  TRY(load_driver());
  TRY(cuDriverGetVersion(&version));
  device->can_overlap = version >= 12030;  // Before CUDA 12.3, no graph can hold such launches.
  TRY(open_context(index, &handle, &device->context));
  TRY(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_MULTIPROCESSOR_COUNT, handle));
  TRY(cuCtxPushCurrent_v2(device->context));
  void *module;
  int error = cuModuleLoadData(&module, image);
  for (int n = 0; n < FUNCTIONS && !error; n++)
    error = cuModuleGetFunction(&device->functions[n], module, names[n]);
  leave_context();
  if (!error) device->workers = multiprocessors * WORKERS_PER_MULTIPROCESSOR;
  return error;
}

static int run(void) {
  static Device devices[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const uint64_t index = call->args[ARGUMENT_DEVICE].bits;
  if (index >= MOST_DEVICES) return CU_ERROR_INVALID_DEVICE;
  Device *device = call->device = &devices[index];
  pthread_mutex_lock(&lock);
  int error = device->workers ? 0 : load(device, (int)index);
  pthread_mutex_unlock(&lock);
  TRY(error);
  call->values[THREADS] = device->workers;
  TRY(cuCtxPushCurrent_v2(device->context));
  tvm_attn_plan(call->values);
  leave_context();
  return call->error;
}

// The result is 0 once all is launched. Otherwise it is the bytes of memory that the call needs,
// or minus the driver's error.
int __tvm_ffi_unchecked(void *self, const Value *args, int32_t count, Value *result) {
  (void)self;
  Call own = {.args = args, .count = count - CUDA_COMMON + DEVICE_COMMON};
  call = &own;
  for (int n = CUDA_COMMON; n < count; n++)
    own.values[n - CUDA_COMMON + DEVICE_COMMON] = args[n].bits;
  const int error = run();
  *result = (Value){1, 0, error ? -error : own.needed};
  return 0;
}

// Divides the caller's memory into the workspace and the shared part. It returns nonzero if the
// call cannot go on.
int tvm_attn_host_reserve(int64_t workspace_bytes, int64_t shared_bytes) {
  const Value *args = call->args;
  const int64_t memory = args[ARGUMENT_MEMORY].bits, start = (workspace_bytes + 255) / 256 * 256;
  if (start + shared_bytes > args[ARGUMENT_MEMORY_BYTES].bits) {
    call->needed = start + shared_bytes;
    return 1;
  }
  call->values[SHARED_BYTES] = shared_bytes;
  call->values[WORKSPACE] = memory;
  call->values[SHARED] = memory + start;
  call->values[STATUS] = args[ARGUMENT_STATUS].bits ? args[ARGUMENT_STATUS].bits : memory;
  return 0;
}

int tvm_attn_host_clear_header(void) {
  void *stream = (void *)call->args[ARGUMENT_STREAM].bits;
  call->error = cuMemsetD8Async(call->values[WORKSPACE], 0, HEADER_BYTES, stream);
  return 0;
}

// `bits` is the bitwise or of an operand's address and its strides in bytes.
int tvm_attn_host_require_aligned(int64_t bits) {
  if (bits % 16) call->error = CU_ERROR_MISALIGNED_ADDRESS;
  return 0;
}

// Describes an operand to the copy engine (TMA), in boxes of 64 columns. An axis that broadcasts
// gets the size 1.
int tvm_attn_host_map(int64_t n, void *address, int64_t rows, int64_t width, int64_t tokens,
                      int64_t heads, int64_t batch, int64_t by_token, int64_t by_head,
                      int64_t by_sequence) {
  const uint64_t sizes[] = {width, by_token ? tokens : 1, by_head ? heads : 1, by_sequence ? batch : 1};
  const uint64_t strides[] = {by_token ? by_token : 16, by_head ? by_head : 16, by_sequence ? by_sequence : 16};
  const uint32_t box[] = {64, rows, 1, 1}, element_strides[] = {1, 1, 1, 1};
  if (!by_token && tokens > 1) call->error = CU_ERROR_INVALID_VALUE;
  if (tokens && batch && !call->error)
    call->error = cuTensorMapEncodeTiled(call->maps[n], CU_TENSOR_MAP_UINT16, 4, address, sizes,
                                         strides, box, element_strides, 0,
                                         CU_TENSOR_MAP_SWIZZLE_128B,
                                         CU_TENSOR_MAP_L2_PROMOTION_128B, 0);
  return 0;
}

// Gives the next launch one more argument.
int tvm_attn_host_pass(int64_t value) {
  call->values[call->count + call->passed++] = value;
  return 0;
}

// If it `overlaps`, a launch may start before this call's last one has ended. If it `cooperates`,
// all its blocks run at once.
int tvm_attn_host_launch(int64_t n, int64_t blocks, int64_t threads, int64_t shared_bytes,
                         int64_t overlaps, int64_t cooperates) {
  const int count = call->count + call->passed;
  call->passed = 0;
  if (blocks > INT32_MAX) call->error = CU_ERROR_INVALID_VALUE;
  if (blocks <= 0 || call->error) return 0;
  Device *device = call->device;
  if (device->shared_bytes[n] < shared_bytes) {
    call->error =
        cuFuncSetAttribute(device->functions[n], CU_FUNC_MAX_DYNAMIC_SHARED_BYTES, shared_bytes);
    if (call->error) return 0;
    device->shared_bytes[n] = shared_bytes;
  }
  void *parameters[MOST_VALUES + 4], *more[] = {
      (void *)&call->args[ARGUMENT_REPORT].bits, &blocks, call->maps[0], call->maps[1]};
  for (int m = 0; m < count; m++) parameters[m] = &call->values[m];
  memcpy(parameters + count, more, sizeof more);
  const LaunchAttribute attribute = {
      cooperates ? CU_LAUNCH_COOPERATIVE : CU_LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
  const LaunchConfig config = {{blocks, 1, 1}, {threads, 1, 1}, shared_bytes,
                               (void *)call->args[ARGUMENT_STREAM].bits, &attribute,
                               cooperates || (overlaps && call->has_launched && device->can_overlap)};
  call->error = cuLaunchKernelEx(&config, device->functions[n], parameters, NULL);
  call->has_launched = 1;
  return 0;
}
