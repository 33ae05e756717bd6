// Lists a compiled model's inputs, runs it on tensors of ones, and shows its outputs:
//
//   tvm-attn compile model.onnx -o model.so
//   tvm-attn build --no-kernels -o runtime
//   cc -I runtime examples/model.c runtime/tvm_attn.so -Wl,-rpath,"$PWD/runtime" -o model
//   ./model model.so

#include <stdio.h>
#include <stdlib.h>

#include "tvm_attn.h"

enum { MOST_TENSORS = 16, MOST_AXES = 8, DYNAMIC_SIZE = 3 };

static void require(int holds, const char *problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem ? problem : tvm_attn_last_error());
  exit(1);
}

static void print_shape(const char *name, const int64_t *shape, int ndim) {
  printf("%s [", name);
  for (int n = 0; n < ndim; n++) printf(n ? ", %lld" : "%lld", (long long)shape[n]);
  printf("]");
}

// A stride of 0 repeats one element along an axis.
static DLTensor ones(const tvm_attn_argument *input, int64_t *shape) {
  static int64_t integer = 1, strides[MOST_AXES];
  static float real = 1;
  const int is_real = input->dtype.code == kDLFloat;
  require(input->ndim <= MOST_AXES && (!is_real || input->dtype.bits == 32), "an unusual input");
  for (int n = 0; n < input->ndim; n++) {
    shape[n] = input->shape[n];
    if (shape[n] < 0) shape[n] = DYNAMIC_SIZE;
  }
  void *data = is_real ? (void *)&real : (void *)&integer;
  const DLTensor tensor = {data, {kDLCPU, 0}, input->ndim, input->dtype, shape, strides, 0};
  return tensor;
}

int main(int count, char **words) {
  tvm_attn_model *model;
  require(count == 2, "usage: model FILE");
  require(tvm_attn_open_model(words[1], &model) == TVM_ATTN_OK, NULL);

  const tvm_attn_argument *inputs, *outputs;
  const size_t input_count = tvm_attn_model_inputs(model, &inputs);
  const size_t output_count = tvm_attn_model_outputs(model, &outputs);
  require(input_count <= MOST_TENSORS && output_count <= MOST_TENSORS, "too many tensors");
  DLTensor feeds[MOST_TENSORS];
  int64_t shapes[MOST_TENSORS][MOST_AXES];
  for (size_t n = 0; n < input_count; n++) {
    print_shape(inputs[n].name, inputs[n].shape, inputs[n].ndim);
    printf("\n");
    feeds[n] = ones(&inputs[n], shapes[n]);
  }

  DLManagedTensor *results[MOST_TENSORS];
  const tvm_attn_status status =
      tvm_attn_run_model(model, feeds, input_count, results, output_count, NULL, 0);
  require(status == TVM_ATTN_OK, NULL);
  for (size_t n = 0; n < output_count; n++) {
    const DLTensor *result = &results[n]->dl_tensor;
    print_shape(outputs[n].name, result->shape, result->ndim);
    if (result->dtype.code == kDLFloat && result->dtype.bits == 32)
      printf(" starts with %.4f", *(const float *)result->data);
    printf("\n");
    results[n]->deleter(results[n]);
  }
  tvm_attn_close_model(model);
  return 0;
}
