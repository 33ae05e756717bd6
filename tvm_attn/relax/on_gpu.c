// The part of `vm.c` that runs a CUDA kernel: on TVM's current stream, with memory from its order.

enum { DEVICE, MEMORY_BYTES, STREAM, MEMORY, STATUS, REPORT, CUDA_COMMON };  // `CUDA_PARAMETERS`
enum { DRIVER_OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, RELEASE_THRESHOLD = 4 };  // the driver's
enum { MOST_DEVICES = 64, REPORT_BYTES = 256, KEPT_DEVICE_BYTES = 256 << 20 };

void *TVMFFIEnvGetStream(int32_t device_type, int32_t device);

static void *driver;
#define CUDA(name, ...) ((int (*)(__VA_ARGS__))dlsym(driver, #name))
#define TRY(call) do { int failed = (call); if (failed) return failed; } while (0)

static const char *check_machine(void) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  const int is_usable = driver && dlsym(driver, "cuMemPoolCreate") && !CUDA(cuInit, unsigned)(0);
  return is_usable ? NULL : "the kernel is for CUDA, and there is no driver or no GPU";
}

// 0 once all is launched, minus the driver's error, or the bytes of memory that it needs.
static int64_t enter(const Call *call, const int64_t *common) {
  const int own = call->count - COMMON_PARAMETERS;
  Value arguments[CUDA_COMMON + own], result;
  for (int n = 0; n < CUDA_COMMON; n++)
    arguments[n] = (Value){n < STREAM ? kTVMFFIInt : kTVMFFIOpaquePtr, 0, common[n]};
  for (int n = 0; n < own; n++)
    arguments[CUDA_COMMON + n] = (Value){call->types[COMMON_PARAMETERS + n], 0, call->values[n]};
  call->entry(NULL, arguments, CUDA_COMMON + own, &result);
  return result.bits;
}

// Only offsets and an 8-bit kernel's mask can be refused. Such a call waits to learn of that,
// unless a graph is being captured.
static int launch_in_context(const Call *call, int device, void *pool, int64_t *status) {
  void *stream = TVMFFIEnvGetStream(kDLCUDA, device);
  int64_t common[CUDA_COMMON] = {[DEVICE] = device, [STREAM] = (intptr_t)stream}, memory;
  const int64_t needed = enter(call, common);
  if (needed <= 0) return -needed;
  int is_capturing = 0;
  if (MAY_REFUSE) TRY(CUDA(cuStreamIsCapturing, void *, int *)(stream, &is_capturing));
  const int waits = MAY_REFUSE && !is_capturing;
  TRY(CUDA(cuMemAllocFromPoolAsync, int64_t *, size_t, void *, void *)(
      &memory, REPORT_BYTES + needed, pool, stream));
  common[MEMORY] = memory + REPORT_BYTES, common[MEMORY_BYTES] = needed;
  common[REPORT] = waits ? memory : 0;
  int error = 0;
  if (waits) error = CUDA(cuMemsetD8Async, int64_t, uint8_t, size_t, void *)(memory, 0, 8, stream);
  if (!error) error = -enter(call, common);
  if (!error && waits)
    error = CUDA(cuMemcpyDtoHAsync_v2, void *, int64_t, size_t, void *)(status, memory, 8, stream);
  CUDA(cuMemFreeAsync, int64_t, void *)(memory, stream);
  return error || !waits ? error : CUDA(cuStreamSynchronize, void *)(stream);
}

typedef struct { void *context, *pool; } Gpu;

// A pool of its own, since the default one gives its memory back whenever something waits.
static int open_gpu(Gpu *gpu, int device) {
  const int32_t pinned_on_this_gpu[22] = {1, 0, 1, device};
  void *pool, *popped;
  int handle;
  TRY(CUDA(cuDeviceGet, int *, int)(&handle, device));
  TRY(CUDA(cuDevicePrimaryCtxRetain, void **, int)(&gpu->context, handle));
  TRY(CUDA(cuCtxPushCurrent_v2, void *)(gpu->context));
  int error = CUDA(cuMemPoolCreate, void **, const void *)(&pool, pinned_on_this_gpu);
  if (!error)
    error = CUDA(cuMemPoolSetAttribute, void *, int, void *)(
        pool, RELEASE_THRESHOLD, &(uint64_t){KEPT_DEVICE_BYTES});
  CUDA(cuCtxPopCurrent_v2, void **)(&popped);
  if (!error) gpu->pool = pool;
  return error;
}

static int launch_on(uint64_t device, const Call *call, int64_t *status) {
  static Gpu gpus[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  if (device >= MOST_DEVICES) return INVALID_DEVICE;
  pthread_mutex_lock(&lock);
  int error = gpus[device].pool ? 0 : open_gpu(&gpus[device], device);
  pthread_mutex_unlock(&lock);
  TRY(error);
  TRY(CUDA(cuCtxPushCurrent_v2, void *)(gpus[device].context));
  error = launch_in_context(call, device, gpus[device].pool, status);
  void *popped;
  CUDA(cuCtxPopCurrent_v2, void **)(&popped);
  return error;
}

static int64_t run_on_gpu(const Runner *runner, Call *call) {
  int64_t status = 0;
  const int error = launch_on(runner->device, call, &status);
  if (!error) return status;
  const char *text = "unknown";
  CUDA(cuGetErrorString, int, const char **)(error, &text);
  (void)FAILURE("CUDA error %d: %s", error, text);
  return error == DRIVER_OUT_OF_MEMORY ? OUT_OF_MEMORY : EXPLAINED;
}

static Runner runner_on(DLDevice device) {
  return (Runner){.run = run_on_gpu, .device = device.device_id};
}
