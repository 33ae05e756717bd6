// The C API of a tvm-attn bundle. Link with the bundle's tvm_attn.so.
//
// Each function takes the tensors of the Python function with its name, then its outputs, then its
// options. Tensors may have any strides, and all lie on the CPU or on one GPU. Any thread may call.

#ifndef TVM_ATTN_H
#define TVM_ATTN_H

#include <stddef.h>
#include <stdint.h>

#include "dlpack/dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// After a type error or a value error, no tensor of the caller's has changed.
typedef enum {
  TVM_ATTN_OK,
  TVM_ATTN_TYPE_ERROR,
  TVM_ATTN_VALUE_ERROR,
  TVM_ATTN_MEMORY_ERROR,
  TVM_ATTN_RUNTIME_ERROR
} tvm_attn_status;

// Says why this thread's last failed call failed. The text lasts until it calls the library again.
const char *tvm_attn_last_error(void);

typedef enum {
  TVM_ATTN_NONE,  // The option keeps its default.
  TVM_ATTN_BOOL,
  TVM_ATTN_INT,
  TVM_ATTN_FLOAT,
  TVM_ATTN_TEXT,
  TVM_ATTN_TENSOR,
  TVM_ATTN_STREAM
} tvm_attn_kind;

// The functions below make one.
typedef struct {
  const char *name;
  tvm_attn_kind kind;
  int64_t integer;
  double real;
  const void *pointer;
} tvm_attn_option;

static inline tvm_attn_option tvm_attn_bool(const char *name, int value) {
  const tvm_attn_option option = {name, TVM_ATTN_BOOL, value != 0, 0, NULL};
  return option;
}

static inline tvm_attn_option tvm_attn_int(const char *name, int64_t value) {
  const tvm_attn_option option = {name, TVM_ATTN_INT, value, 0, NULL};
  return option;
}

static inline tvm_attn_option tvm_attn_float(const char *name, double value) {
  const tvm_attn_option option = {name, TVM_ATTN_FLOAT, 0, value, NULL};
  return option;
}

static inline tvm_attn_option tvm_attn_text(const char *name, const char *value) {
  const tvm_attn_option option = {name, TVM_ATTN_TEXT, 0, 0, value};
  return option;
}

static inline tvm_attn_option tvm_attn_tensor(const char *name, const DLTensor *value) {
  const tvm_attn_option option = {name, TVM_ATTN_TENSOR, 0, 0, value};
  return option;
}

// A call on a GPU runs on this `CUstream`, and otherwise on stream 0.
static inline tvm_attn_option tvm_attn_stream(void *stream) {
  const tvm_attn_option option = {"stream", TVM_ATTN_STREAM, 0, 0, stream};
  return option;
}

tvm_attn_status tvm_attn_attention(
    const DLTensor *q, const DLTensor *k, const DLTensor *v, const DLTensor *out,
    const tvm_attn_option *options, size_t count);

tvm_attn_status tvm_attn_varlen_attention(
    const DLTensor *q, const DLTensor *k, const DLTensor *v, const DLTensor *cu_seqlens_q,
    const DLTensor *cu_seqlens_k, const DLTensor *out,
    const tvm_attn_option *options, size_t count);

tvm_attn_status tvm_attn_attention_backward(
    const DLTensor *dout, const DLTensor *q, const DLTensor *k, const DLTensor *v,
    const DLTensor *out, const DLTensor *lse, const DLTensor *dq, const DLTensor *dk,
    const DLTensor *dv, const tvm_attn_option *options, size_t count);

tvm_attn_status tvm_attn_quantized_attention(
    const DLTensor *q, const DLTensor *k, const DLTensor *v, const DLTensor *out,
    const tvm_attn_option *options, size_t count);

tvm_attn_status tvm_attn_decode(
    const DLTensor *q, const DLTensor *k_cache, const DLTensor *v_cache, const DLTensor *lengths,
    const DLTensor *out, const tvm_attn_option *options, size_t count);

// `page_table` may be NULL.
tvm_attn_status tvm_attn_paged_attention(
    const DLTensor *q, const DLTensor *k_cache, const DLTensor *v_cache,
    const DLTensor *cu_seqlens_q, const DLTensor *lengths, const DLTensor *page_table,
    const DLTensor *out, const tvm_attn_option *options, size_t count);

// `v` and `v_cache` are NULL where V is a slice of K's cache.
tvm_attn_status tvm_attn_write_cache(
    const DLTensor *k, const DLTensor *v, const DLTensor *k_cache, const DLTensor *v_cache,
    const tvm_attn_option *options, size_t count);

// A model from `tvm-attn compile`. Its file is native code: trust it as such.
typedef struct tvm_attn_model tvm_attn_model;

// An input or an output. A size of -1 is dynamic.
typedef struct {
  const char *name;
  DLDataType dtype;
  int32_t ndim;
  const int64_t *shape;
} tvm_attn_argument;

tvm_attn_status tvm_attn_open_model(const char *path, tvm_attn_model **model);

// These return how many there are, and set `list` to an array that lasts as long as the model.
size_t tvm_attn_model_inputs(const tvm_attn_model *model, const tvm_attn_argument **list);
size_t tvm_attn_model_outputs(const tvm_attn_model *model, const tvm_attn_argument **list);

// The tensors are on the CPU, in the order of those lists. Each output is new and dense, and the
// caller frees it through its `deleter`. Several threads may run one model at once.
tvm_attn_status tvm_attn_run_model(
    tvm_attn_model *model, const DLTensor *inputs, size_t input_count, DLManagedTensor **outputs,
    size_t output_count, const tvm_attn_option *options, size_t count);

void tvm_attn_close_model(tvm_attn_model *model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
