// One fused attention as a packed function for the Relax VM, with its kernel inside.
// "site.h" defines FUNCTION, SITE_WORDS, INPUTS, KERNEL_FILE and CPU_FITS.

#include "site.h"

#include "attend.c"

#include <tvm/ffi/c_api.h>

__asm__(".pushsection .rodata\n"
        "kernel_start: .incbin \"" KERNEL_FILE "\"\n"
        "kernel_end:\n"
        ".popsection");
extern const char kernel_start[] __attribute__((visibility("hidden")));
extern const char kernel_end[] __attribute__((visibility("hidden")));

// TVM fills this in when it loads the module. The rest of the model runs on those threads too.
__attribute__((weak)) int (*__TVMBackendParallelLaunch)(Share, void *, int);

typedef struct { void (*body)(void *); void *data; } Work;

static int do_work(int id, Group *group, void *work) {
  ((Work *)work)->body(((Work *)work)->data);
  return 0;
}

static void tvm_team(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  __TVMBackendParallelLaunch(do_work, &(Work){body, data}, 0);
}

static int count_threads(int id, Group *group, void *count) {
  if (!id) *(int64_t *)count = group->count;
  return 0;
}

static Kernel kernel;
static char load_failure[sizeof message];

static void load(void) {
  const char *failure = CPU_FITS ? load_kernel(&kernel, kernel_start, kernel_end - kernel_start)
                                 : "this CPU lacks instructions that the kernel was built for";
  if (failure) strcpy(load_failure, failure);
}

static const char *describe(const TVMFFIAny *argument, Tensor *tensor) {
  const DLTensor *x = argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) x = (DLTensor *)(argument->v_obj + 1);
  else if (argument->type_index != kTVMFFIDLTensorPtr) return "an argument is not a tensor";
  *tensor = (Tensor){(char *)x->data + x->byte_offset, x->ndim, x->shape};
  if (x->device.device_type != kDLCPU) return "a tensor is not on the CPU, which this was fused for";
  for (int n = 0; x->strides && elements(tensor, 0) && n < x->ndim; n++)
    if (x->shape[n] > 1 && x->strides[n] != elements(tensor, n + 1)) return "a tensor is not dense";
  return NULL;
}

static const char *run(const TVMFFIAny *arguments, int32_t count) {
  static const union { int64_t words[sizeof(Site) / 8]; Site site; } given = {{SITE_WORDS}};
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  Tensor tensors[INPUTS + 1];
  if (count != INPUTS + 1) return "wrong number of arguments";
  for (int n = 0; n < count; n++) {
    const char *failure = describe(&arguments[n], &tensors[n]);
    if (failure) return failure;
  }
  pthread_once(&once, load);
  if (*load_failure) return load_failure;
  Runner runner = {run_on_cpu, tvm_team, 1};
  if (__TVMBackendParallelLaunch) __TVMBackendParallelLaunch(count_threads, &runner.threads, 0);
  return attend(&given.site, &kernel, &runner, tensors, &tensors[INPUTS]);
}

int FUNCTION(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  const char *parts[] = {"tvm-attn: ", run(arguments, count)};
  if (parts[1]) TVMFFIErrorSetRaisedFromCStrParts("ValueError", parts, 2);
  return parts[1] ? -1 : 0;
}
