// Causal attention from C, on a bundle's portable kernel:
//
//   tvm-attn build --target generic --op attention --dtype float32 --head-dim 64 -o kernels
//   cc -I kernels examples/attention.c -ldl -o attention && ./attention kernels

#include "tvm_attn.h"

enum { HEADS = 2, TOKENS = 100, D = 64, THREADS = 2 };
static float q[HEADS][TOKENS][D], k[HEADS][TOKENS][D], v[HEADS][TOKENS][D], out[HEADS][TOKENS][D];

int main(int count, char **words) {
  tvm_attn_kernel kernel;
  if (tvm_attn_open(&kernel, count > 1 ? words[1] : ".", TVM_ATTN_ATTENTION_FLOAT32_D64_GENERIC)) {
    fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  // All scores are equal, so a query gets the mean of the values up to its own.
  for (int j = 0; j < TOKENS; j++) v[1][j][0] = j;

  tvm_attn_attention call = {
      .q = q, .k = k, .v = v, .out = out,
      .batch = 1, .heads = HEADS, .kv_heads = HEADS, .queries = TOKENS, .keys = TOKENS,
      .left = TVM_ATTN_UNBOUNDED, .right = 0, .scale = 0.125};
  call.q_stride1 = call.k_stride1 = call.v_stride1 = call.out_stride1 = TOKENS * D;
  call.q_stride2 = call.k_stride2 = call.v_stride2 = call.out_stride2 = D;
  if (tvm_attn_run(attention, &kernel, THREADS, &call)) return 1;
  printf("%.2f %.2f\n", out[1][10][0], out[1][TOKENS - 1][0]);
  return 0;
}
