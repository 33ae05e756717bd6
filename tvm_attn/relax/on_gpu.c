// The part of `vm.c` that runs a CUDA kernel: on TVM's current stream, with memory from its order.

enum { DEVICE, MEMORY_BYTES, STREAM, MEMORY, STATUS, REPORT, CUDA_COMMON };  // `CUDA_PARAMETERS`
enum { DRIVER_OUT_OF_MEMORY = 2, MOST_DEVICES = 64, REPORT_BYTES = 256 };

void *TVMFFIEnvGetStream(int32_t device_type, int32_t device);

static void *driver;
#define CUDA(name, ...) ((int (*)(__VA_ARGS__))dlsym(driver, #name))
#define TRY(call) do { int failed = (call); if (failed) return failed; } while (0)

static const char *check_machine(void) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  const int is_usable = driver && dlsym(driver, "cuMemAllocAsync") && !CUDA(cuInit, unsigned)(0);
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
static int launch_in_context(const Call *call, int device, int64_t *status) {
  void *stream = TVMFFIEnvGetStream(kDLCUDA, device);
  int64_t common[CUDA_COMMON] = {[DEVICE] = device, [STREAM] = (intptr_t)stream}, memory;
  const int64_t needed = enter(call, common);
  if (needed <= 0) return -needed;
  int is_capturing = 0;
  if (MAY_REFUSE) TRY(CUDA(cuStreamIsCapturing, void *, int *)(stream, &is_capturing));
  const int waits = MAY_REFUSE && !is_capturing;
  TRY(CUDA(cuMemAllocAsync, int64_t *, size_t, void *)(&memory, REPORT_BYTES + needed, stream));
  common[MEMORY] = memory + REPORT_BYTES, common[MEMORY_BYTES] = needed;
  common[REPORT] = waits ? memory : 0;
  int error = waits ? CUDA(cuMemsetD8Async, int64_t, uint8_t, size_t, void *)(memory, 0, 8, stream) : 0;
  if (!error) error = -enter(call, common);
  if (!error && waits)
    error = CUDA(cuMemcpyDtoHAsync_v2, void *, int64_t, size_t, void *)(status, memory, 8, stream);
  CUDA(cuMemFreeAsync, int64_t, void *)(memory, stream);
  return error || !waits ? error : CUDA(cuStreamSynchronize, void *)(stream);
}

static int launch_on(int device, const Call *call, int64_t *status) {
  static void *_Atomic contexts[MOST_DEVICES];
  void *context = device < MOST_DEVICES ? contexts[device] : NULL;
  int handle;
  if (!context) {
    TRY(CUDA(cuDeviceGet, int *, int)(&handle, device));
    TRY(CUDA(cuDevicePrimaryCtxRetain, void **, int)(&context, handle));
    if (device < MOST_DEVICES) contexts[device] = context;
  }
  TRY(CUDA(cuCtxPushCurrent_v2, void *)(context));
  const int error = launch_in_context(call, device, status);
  CUDA(cuCtxPopCurrent_v2, void **)(&context);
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
