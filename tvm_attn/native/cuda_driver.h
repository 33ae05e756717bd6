// NVIDIA's driver for C code. It is loaded on first use, so that no file links against it.
// `header.py` fills in the declarations from `cuda_api.py`.

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

// GENERATED

enum { MOST_DEVICES = 64 };

// Every function here returns 0 or an error of the driver.
#define TRY(call) do { int failed = (call); if (failed) return failed; } while (0)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
CUDA_FUNCTIONS(DECLARE)
#undef DECLARE

static int load_driver(void) {
  void *library = dlopen(CUDA_LIBRARY, RTLD_NOW);
  if (!library) return CU_ERROR_STUB_LIBRARY;
#define FIND(name, ...) if (!name && !(name = dlsym(library, #name))) return CU_ERROR_STUB_LIBRARY;
  CUDA_FUNCTIONS(FIND)
#undef FIND
  return cuInit(0);
}

// Finds a GPU's primary context, which is the one that PyTorch and TVM use too.
static int open_context(int index, int *handle, void **context) {
  TRY(cuDeviceGet(handle, index));
  return cuDevicePrimaryCtxRetain(context, *handle);
}

static void leave_context(void) {
  void *popped;
  cuCtxPopCurrent_v2(&popped);
}
