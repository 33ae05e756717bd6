// The entry's back end for CUDA. All its work, allocations included, is in the stream's order.

#include "cuda_driver.h"

enum { REPORT_BYTES = 256 };  // The report is one word, but what follows it has to stay aligned.

typedef struct { void *context, *pool; int major; } Gpu;
static Gpu gpus[MOST_DEVICES];

static const Gpu *current_gpu(void) { return &gpus[request.runner.device.device_id]; }

static void require_success(int error) {
  if (!error) return;
  if (error == CU_ERROR_OUT_OF_MEMORY) MEMORY_ERROR();
  const char *text = "there is no driver or no GPU";
  if (cuGetErrorString) cuGetErrorString(error, &text);
  if (IS_LOADING_ERROR(error)) RUNTIME_ERROR("CUDA error %d: %s: " OLD_DRIVER, error, text);
  RUNTIME_ERROR("CUDA error %d: %s", error, text);
}

static int set_up_gpu(Gpu *gpu, int device) {
  const int32_t properties[POOL_PROPERTY_WORDS] = {
      CU_ALLOCATION_PINNED, CU_HANDLE_TYPE_NONE, CU_LOCATION_DEVICE, device};
  uint64_t kept_bytes = POOL_KEPT_BYTES;
  void *pool;
  int handle;
  TRY(load_driver());
  TRY(open_context(device, &handle, &gpu->context));
  TRY(cuDeviceGetAttribute(&gpu->major, CU_DEVICE_COMPUTE_CAPABILITY_MAJOR, handle));
  TRY(cuCtxPushCurrent_v2(gpu->context));
  int error = cuMemPoolCreate(&pool, properties);
  if (!error) error = cuMemPoolSetAttribute(pool, CU_POOL_RELEASE_THRESHOLD, &kept_bytes);
  leave_context();
  if (!error) gpu->pool = pool;
  return error;
}

static void open_gpu(void) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const int device = request.runner.device.device_id;
  if (device < 0 || device >= MOST_DEVICES)
    VALUE_ERROR("got tensors on cuda:%d, expected a GPU from 0 to %d", device, MOST_DEVICES - 1);
  pthread_mutex_lock(&lock);
  const int error = gpus[device].pool ? 0 : set_up_gpu(&gpus[device], device);
  pthread_mutex_unlock(&lock);
  require_success(error);
  require_success(cuCtxPushCurrent_v2(gpus[device].context));
}

static void *allocate_on_gpu(int64_t bytes) {
  uint64_t memory;
  void *pool = current_gpu()->pool;
  require_success(cuMemAllocFromPoolAsync(&memory, bytes ? bytes : 1, pool, request.runner.stream));
  return (void *)memory;
}

static void free_on_gpu(void *memory) { cuMemFreeAsync((uint64_t)memory, request.runner.stream); }

static void clear_on_gpu(void *memory, int64_t bytes) {
  require_success(cuMemsetD8Async((uint64_t)memory, 0, bytes, request.runner.stream));
}

static void upload_on_gpu(void *memory, int64_t word) {
  const UploadParameters p = {.out = memory, .count = 1, .words = {word}};
  launch(&(Spec){OP_UPLOAD, TYPE_FLOAT32, .mask = ABSENT}, &p, 0, 0);
}

// No operand has more axes than the kernel has loops. Its last loops take them.
static void copy_on_gpu(const View *target, const View *source) {
  CopyParameters p = {
      .x = {(intptr_t)source->data, source->type}, .out = {(intptr_t)target->data, target->type},
      .item_bytes = target->item_bytes};
  for (int n = 0; n < COPY_AXES; n++) {
    const int axis = n - COPY_AXES + source->rank;
    p.sizes[n] = axis < 0 ? 1 : source->shape[axis];
    p.x[2 + n] = axis < 0 ? 0 : source->strides[axis];
    p.out[2 + n] = axis < 0 ? 0 : target->strides[axis];
  }
  launch(&(Spec){OP_COPY, TYPE_FLOAT32, .mask = ABSENT}, &p, 0, 0);
}

// Returns 0 once all is launched, or the bytes of memory that the kernel needs.
static int64_t enter(const Kernel *kernel, int op, const int64_t *common, const int64_t *values) {
  const int own = OPERATORS[op].count - COMMON_PARAMETERS;
  Value arguments[CUDA_COMMON + own], result;
  for (int n = 0; n < CUDA_COMMON; n++) arguments[n] = (Value){CUDA_TYPES[n], 0, common[n]};
  for (int n = 0; n < own; n++)
    arguments[CUDA_COMMON + n] = (Value){OPERATORS[op].types[COMMON_PARAMETERS + n], 0, values[n]};
  if (kernel->entry(NULL, arguments, CUDA_COMMON + own, &result))
    RUNTIME_ERROR("the %s kernel failed", OPERATORS[op].name);
  if (result.bits < 0) require_success(-result.bits);
  return result.bits;
}

// A call that the kernel may refuse waits to learn of that, unless a graph is being captured.
static int run_on_gpu(const Kernel *kernel, int op, const void *values, int is_large,
                      int may_refuse) {
  void *stream = request.runner.stream;
  int64_t common[CUDA_COMMON] = {
      [ARGUMENT_DEVICE] = request.runner.device.device_id, [ARGUMENT_STREAM] = (intptr_t)stream};
  const int64_t needed = enter(kernel, op, common, values);
  if (!needed) return 1;
  int is_capturing = 0;
  if (may_refuse) require_success(cuStreamIsCapturing(stream, &is_capturing));
  const int waits = may_refuse && !is_capturing;
  char *report = temporary(REPORT_BYTES + needed);
  int64_t status = 0;
  common[ARGUMENT_MEMORY] = (intptr_t)report + REPORT_BYTES;
  common[ARGUMENT_MEMORY_BYTES] = needed;
  common[ARGUMENT_REPORT] = waits ? (intptr_t)report : 0;
  if (waits) clear_on_gpu(report, sizeof status);
  enter(kernel, op, common, values);
  if (waits) {
    require_success(cuMemcpyDtoHAsync_v2(&status, (uint64_t)report, sizeof status, stream));
    require_success(cuStreamSynchronize(stream));
  }
  return !status;
}

static const Backend CUDA = {
    .open = open_gpu, .close = leave_context, .allocate = allocate_on_gpu, .free = free_on_gpu,
    .clear = clear_on_gpu, .upload = upload_on_gpu, .copy = copy_on_gpu, .run = run_on_gpu};
