// One fused attention as a packed function for the Relax VM, with its kernel inside.
// "site.h" defines FUNCTION, SITE_WORDS, INPUTS and ON_CUDA.

#include "site.h"

#include "attend.c"
#include "builds.c"

#include <tvm/ffi/c_api.h>

EMBED_BUILDS(kernel_builds);
static Kernel kernel;
static char load_failure[sizeof message];

#if ON_CUDA
#include "entry/cuda.c"

void *TVMFFIEnvGetStream(int32_t device_type, int32_t device);

static Runner runner_on(DLDevice device) {
  void *stream = TVMFFIEnvGetStream(kDLCUDA, device.device_id);
  return (Runner){&CUDA, .kernel = &kernel, .device = device, .stream = stream};
}
#else
// TVM fills this in when it loads the module.
__attribute__((weak)) int (*__TVMBackendParallelLaunch)(Share, void *, int);
#define TVM_LAUNCH __TVMBackendParallelLaunch
#include "tvm_team.c"

static Runner runner_on(DLDevice device) { return on_tvm_threads(&kernel, device); }
#endif

static void load(void) {
  const char *failure = load_best(&kernel, &kernel_builds);
  if (failure) strcpy(load_failure, failure);
}

static const char *describe(const TVMFFIAny *argument, Tensor *tensor, DLDevice *device) {
  const DLTensor *x = argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) x = (DLTensor *)(argument->v_obj + 1);
  else if (argument->type_index != kTVMFFIDLTensorPtr) return "an argument is not a tensor";
  *tensor = (Tensor){(char *)x->data + x->byte_offset, x->ndim, x->shape};
  if ((*device = x->device).device_type != (ON_CUDA ? kDLCUDA : kDLCPU))
    return "a tensor is on another kind of device than FuseAttention's target";
  int64_t count = 1;
  int has_gaps = 0;
  for (int n = x->ndim - 1; x->strides && n >= 0; n--) {
    has_gaps |= x->shape[n] > 1 && x->strides[n] != count;
    count *= x->shape[n];
  }
  return has_gaps && count ? "a tensor is not dense" : NULL;
}

static const char *run(const TVMFFIAny *arguments, int32_t count) {
  static const union { int64_t words[sizeof(Site) / 8]; Site site; } given = {{SITE_WORDS}};
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  Tensor tensors[INPUTS + 1];
  DLDevice device;
  if (count != INPUTS + 1) return "wrong number of arguments";
  for (int n = 0; n < count; n++) {
    const char *failure = describe(&arguments[n], &tensors[n], &device);
    if (failure) return failure;
  }
  pthread_once(&once, load);
  if (*load_failure) return load_failure;
  const Runner runner = runner_on(device);
  return attend(&given.site, &runner, tensors, &tensors[INPUTS]);
}

int FUNCTION(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  const char *parts[] = {"tvm-attn: ", run(arguments, count)};
  if (parts[1]) TVMFFIErrorSetRaisedFromCStrParts("ValueError", parts, 2);
  return parts[1] ? -1 : 0;
}
