// Calls this bundle's kernels from C, with no Python. Link with -ldl.
//
// Zero an operator's struct, fill it in, and pass it to tvm_attn_run. Nothing is checked: sizes,
// strides (in elements) and dtypes have to be right, and the CPU has to have the kernel's tier.

#ifndef TVM_ATTN_H
#define TVM_ATTN_H

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// GENERATED

typedef struct {
  void *entry;
  int64_t scratch_bytes;
  int64_t (*call)(const void *);
} tvm_attn_kernel;

static inline void *tvm_attn_library(const char *folder, const char *file) {
  char path[4096];
  if (snprintf(path, sizeof path, "%s/%s", folder, file) >= (int)sizeof path) return NULL;
  return dlopen(path, RTLD_NOW);
}

// `file` is one of the names above. Returns 0, or -1 with the cause in dlerror().
static inline int tvm_attn_open(tvm_attn_kernel *kernel, const char *folder, const char *file) {
  void *launcher = tvm_attn_library(folder, TVM_ATTN_LAUNCHER);
  void *code = launcher ? tvm_attn_library(folder, file) : NULL;
  if (!code || !(kernel->entry = dlsym(code, TVM_ATTN_ENTRY))) return -1;
  *(void **)dlsym(code, "__TVMBackendParallelLaunch") = dlsym(launcher, "tvm_attn_parallel_launch");
  kernel->scratch_bytes = *(int64_t *)dlsym(code, TVM_ATTN_SCRATCH);
  void *call = dlsym(launcher, "tvm_attn_call");
  memcpy(&kernel->call, &call, sizeof call);
  return 0;
}

static inline int64_t tvm_attn_launch(const tvm_attn_kernel *kernel, int threads,
                                      const int32_t *types, const void *values, size_t bytes) {
  int64_t call[6 + TVM_ATTN_MOST_PARAMETERS] = {
      (intptr_t)kernel->entry, (intptr_t)types, (int64_t)(TVM_ATTN_COMMON_PARAMETERS + bytes / 8),
      kernel->scratch_bytes, 0, threads > 1 ? threads : 1};
  memcpy(call + 6, values, bytes);
  return kernel->call(call);
}

// 0 if the kernel ran, above 0 if it refused its input, and below 0 if memory or AMX was denied.
#define tvm_attn_run(op, kernel, threads, arguments) \
  tvm_attn_launch(kernel, threads, tvm_attn_##op##_types, arguments, sizeof(tvm_attn_##op))

#endif
