// Causal attention from C or C++:
//
//   tvm-attn build --op attention --dtype float32 --head-dim 64 -o kernels
//   cc -I kernels examples/attention.c kernels/tvm_attn.so -Wl,-rpath,"$PWD/kernels" -o attention
//   ./attention

#include <stdio.h>

#include "tvm_attn.h"

enum { HEADS = 2, TOKENS = 100, D = 64 };
static float q[HEADS][TOKENS][D], k[HEADS][TOKENS][D], v[HEADS][TOKENS][D], out[HEADS][TOKENS][D];

// A tensor with no strides is dense.
static DLTensor tensor(void *data) {
  static int64_t shape[] = {1, HEADS, TOKENS, D};
  const DLTensor described = {data, {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape, NULL, 0};
  return described;
}

int main(void) {
  // All scores are equal, so a query gets the mean of the values up to its own.
  for (int j = 0; j < TOKENS; j++) v[1][j][0] = (float)j;

  const DLTensor queries = tensor(q), keys = tensor(k), values = tensor(v), result = tensor(out);
  const tvm_attn_option options[] = {tvm_attn_bool("causal", 1), tvm_attn_int("threads", 2)};
  if (tvm_attn_attention(&queries, &keys, &values, &result, options, 2) != TVM_ATTN_OK) {
    fprintf(stderr, "%s\n", tvm_attn_last_error());
    return 1;
  }
  printf("%.2f %.2f\n", out[1][10][0], out[1][TOKENS - 1][0]);
  return 0;
}
