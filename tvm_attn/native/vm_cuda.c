// The part of `vm.c` that runs a CUDA kernel. It uses TVM's current stream, and allocates in that
// stream's order.

#include "cuda_driver.h"

enum { REPORT_BYTES = 256 };  // The report is one word, but what follows it has to stay aligned.

void *TVMFFIEnvGetStream(int32_t device_type, int32_t device);

static const char *check_machine(void) {
  return load_driver() ? "the kernel is for CUDA, and there is no driver or no GPU" : NULL;
}

// Returns 0 once all is launched, minus the driver's error, or the bytes of memory that it needs.
static int64_t enter(const Call *call, const int64_t *common) {
  const int own = call->count - COMMON_PARAMETERS;
  Value arguments[CUDA_COMMON + own], result;
  for (int n = 0; n < CUDA_COMMON; n++)
    arguments[n] = (Value){n < ARGUMENT_STREAM ? kTVMFFIInt : kTVMFFIOpaquePtr, 0, common[n]};
  for (int n = 0; n < own; n++)
    arguments[CUDA_COMMON + n] = (Value){call->types[COMMON_PARAMETERS + n], 0, call->values[n]};
  call->entry(NULL, arguments, CUDA_COMMON + own, &result);
  return result.bits;
}

// Only offsets and an 8-bit kernel's mask can be refused. Such a call waits to learn of that,
// unless a graph is being captured.
static int launch_in_context(const Call *call, int device, void *pool, int64_t *status) {
  void *stream = TVMFFIEnvGetStream(kDLCUDA, device);
  int64_t common[CUDA_COMMON] = {[ARGUMENT_DEVICE] = device, [ARGUMENT_STREAM] = (intptr_t)stream};
  const int64_t needed = enter(call, common);
  if (needed <= 0) return -needed;
  int is_capturing = 0;
  if (MAY_REFUSE) TRY(cuStreamIsCapturing(stream, &is_capturing));
  const int waits = MAY_REFUSE && !is_capturing;
  uint64_t memory;
  TRY(cuMemAllocFromPoolAsync(&memory, REPORT_BYTES + needed, pool, stream));
  common[ARGUMENT_MEMORY] = memory + REPORT_BYTES;
  common[ARGUMENT_MEMORY_BYTES] = needed;
  common[ARGUMENT_REPORT] = waits ? memory : 0;
  int error = 0;
  if (waits) error = cuMemsetD8Async(memory, 0, sizeof *status, stream);
  if (!error) error = -enter(call, common);
  if (!error && waits) error = cuMemcpyDtoHAsync_v2(status, memory, sizeof *status, stream);
  cuMemFreeAsync(memory, stream);
  return error || !waits ? error : cuStreamSynchronize(stream);
}

typedef struct { void *context, *pool; } Gpu;

static int open_gpu(Gpu *gpu, int device) {
  const int32_t properties[POOL_PROPERTY_WORDS] = {
      CU_ALLOCATION_PINNED, CU_HANDLE_TYPE_NONE, CU_LOCATION_DEVICE, device};
  uint64_t kept_bytes = POOL_KEPT_BYTES;
  void *pool;
  int handle;
  TRY(open_context(device, &handle, &gpu->context));
  TRY(cuCtxPushCurrent_v2(gpu->context));
  int error = cuMemPoolCreate(&pool, properties);
  if (!error) error = cuMemPoolSetAttribute(pool, CU_POOL_RELEASE_THRESHOLD, &kept_bytes);
  leave_context();
  if (!error) gpu->pool = pool;
  return error;
}

static int launch_on(uint64_t device, const Call *call, int64_t *status) {
  static Gpu gpus[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  if (device >= MOST_DEVICES) return CU_ERROR_INVALID_DEVICE;
  pthread_mutex_lock(&lock);
  int error = gpus[device].pool ? 0 : open_gpu(&gpus[device], device);
  pthread_mutex_unlock(&lock);
  TRY(error);
  TRY(cuCtxPushCurrent_v2(gpus[device].context));
  error = launch_in_context(call, device, gpus[device].pool, status);
  leave_context();
  return error;
}

static int64_t run_on_gpu(const Runner *runner, Call *call) {
  int64_t status = 0;
  const int error = launch_on(runner->device, call, &status);
  if (!error) return status;
  const char *text = "unknown";
  cuGetErrorString(error, &text);
  (void)FAILURE("CUDA error %d: %s", error, text);
  return error == CU_ERROR_OUT_OF_MEMORY ? OUT_OF_MEMORY : EXPLAINED;
}

static Runner runner_on(DLDevice device) {
  return (Runner){.run = run_on_gpu, .device = device.device_id};
}
