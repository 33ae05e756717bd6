// Runs on a TVM RPC server, which can pass tensors but no pointers. It loads and times kernels.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <tvm/ffi/c_api.h>

#include "launcher.c"

static void *data_of(const TVMFFIAny *value) {
  const DLTensor *tensor = value->type_index == kTVMFFITensor ? (void *)(value->v_obj + 1) : value->v_ptr;
  return (char *)tensor->data + tensor->byte_offset;
}

// (text, size): fills in the start of /proc/cpuinfo, and gives the number of cores.
int __tvm_ffi_describe(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  FILE *file = fopen("/proc/cpuinfo", "r");
  if (file && fread(data_of(args), 1, args[1].v_int64, file)) fclose(file);
  cpu_set_t cores;
  result->type_index = kTVMFFIInt;
  result->v_int64 = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  return 0;
}

// (path, types, values, count of values, memory, threads): gives the seconds, or -1 for a failure.
// A pointer's value is its offset in the memory.
int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  result->type_index = kTVMFFIFloat;
  result->v_float64 = -1;
  void *code = dlopen(data_of(args), RTLD_NOW);
  const int64_t *values = data_of(args + 2), length = args[3].v_int64;
  Call *call = code ? malloc(sizeof(Call) + 8 * length) : NULL;
  if (!call) return 0;
  *(void **)dlsym(code, "__TVMBackendParallelLaunch") = tvm_attn_parallel_launch;
  *call = (Call){dlsym(code, "__tvm_ffi_main"), data_of(args + 1), COMMON_PARAMETERS + length,
                 *(int64_t *)dlsym(code, "tvm_attn_scratch_bytes"), NULL, args[5].v_int64};
  for (int n = 0; n < length; n++) {
    int is_address = call->types[COMMON_PARAMETERS + n] == kTVMFFIOpaquePtr && values[n];
    call->values[n] = values[n] + (is_address ? (intptr_t)data_of(args + 4) : 0);
  }
  struct timespec start, stop;
  clock_gettime(CLOCK_MONOTONIC, &start);
  int64_t status = tvm_attn_call(call);
  clock_gettime(CLOCK_MONOTONIC, &stop);
  if (!status) result->v_float64 = stop.tv_sec - start.tv_sec + (stop.tv_nsec - start.tv_nsec) * 1e-9;
  free(call);
  return 0;
}
