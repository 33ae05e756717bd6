// One fused attention as a packed function for the Relax VM, with its kernel inside.
// "site.h" defines FUNCTION, SITE_WORDS, INPUTS, DEVICE_TYPE, CPU_FITS and MAY_REFUSE, and
// "device.c" is `vm_cpu.c` or `vm_cuda.c`.

#include "site.h"

#include "attend.c"

#include <tvm/ffi/c_api.h>

__asm__(".pushsection .rodata\n"
        "kernel_start: .incbin \"kernel.so\"\n"
        "kernel_end:\n"
        ".popsection");
extern const char kernel_start[] __attribute__((visibility("hidden")));
extern const char kernel_end[] __attribute__((visibility("hidden")));

#include "device.c"

static Kernel kernel;
static char load_failure[sizeof message];

static void load(void) {
  const char *failure = check_machine();
  if (!failure) failure = load_kernel(&kernel, kernel_start, kernel_end - kernel_start);
  if (failure) strcpy(load_failure, failure);
}

static const char *describe(const TVMFFIAny *argument, Tensor *tensor, DLDevice *device) {
  const DLTensor *x = argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) x = (DLTensor *)(argument->v_obj + 1);
  else if (argument->type_index != kTVMFFIDLTensorPtr) return "an argument is not a tensor";
  *tensor = (Tensor){(char *)x->data + x->byte_offset, x->ndim, x->shape};
  if ((*device = x->device).device_type != DEVICE_TYPE)
    return "a tensor is on another kind of device than FuseAttention's target";
  for (int n = 0; x->strides && elements(tensor, 0) && n < x->ndim; n++)
    if (x->shape[n] > 1 && x->strides[n] != elements(tensor, n + 1)) return "a tensor is not dense";
  return NULL;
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
  return attend(&given.site, &kernel, &runner, tensors, &tensors[INPUTS]);
}

int FUNCTION(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  const char *parts[] = {"tvm-attn: ", run(arguments, count)};
  if (parts[1]) TVMFFIErrorSetRaisedFromCStrParts("ValueError", parts, 2);
  return parts[1] ? -1 : 0;
}
