// The functions in tvm-ffi's form: the tensors, and then a name and a value for each option.

enum { MOST_OPTIONS = 32 };

typedef struct { const Function *function; const TVMFFIAny *values; int count; } PackedCall;

// Returns NULL for a value that is no text.
static const char *text_in(const TVMFFIAny *value) {
  switch (value->type_index) {
    case kTVMFFIRawStr: return value->v_c_str;
    case kTVMFFISmallStr: return value->v_bytes;
    case kTVMFFIStr: return ((const TVMFFIByteArray *)(value->v_obj + 1))->data;
    default: return NULL;
  }
}

static const DLTensor *tensor_in(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)(value->v_obj + 1);
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

static tvm_attn_option option_in(const char *name, const TVMFFIAny *value) {
  if (text_in(value)) return tvm_attn_text(name, text_in(value));
  if (tensor_in(value)) return tvm_attn_tensor(name, tensor_in(value));
  switch (value->type_index) {
    case kTVMFFINone: return (tvm_attn_option){name, TVM_ATTN_NONE};
    case kTVMFFIBool: return tvm_attn_bool(name, value->v_int64);
    case kTVMFFIInt: return tvm_attn_int(name, value->v_int64);
    case kTVMFFIFloat: return tvm_attn_float(name, value->v_float64);
    case kTVMFFIOpaquePtr: return (tvm_attn_option){name, TVM_ATTN_STREAM, .pointer = value->v_ptr};
  }
  const char *advice = strcmp(name, "window") ? "" : "; pass window_left and window_right";
  TYPE_ERROR("%.64s: got an object, expected a bool, a number of 64 bits, a text or a tensor%s",
             name, advice);
}

static void *current_stream(int32_t device_type, int32_t device) {
  void *(*get_stream)(int32_t, int32_t) = ffi_function("TVMFFIEnvGetStream");
  return get_stream ? get_stream(device_type, device) : NULL;
}

static void run_packed(const void *data) {
  const PackedCall *call = data;
  const Function *function = call->function;
  const DLTensor *tensors[MOST_TENSORS];
  tvm_attn_option options[MOST_OPTIONS];
  char name[sizeof *given.names];
  int n = 0;
  for (; name_at(function->tensors, n, name); n++) {
    if (n == call->count)
      TYPE_ERROR("%s: got %d arguments, expected the tensors %s", function->name, n, function->tensors);
    tensors[n] = tensor_in(&call->values[n]);
    if (!tensors[n] && call->values[n].type_index != kTVMFFINone)
      TYPE_ERROR("%s: got another kind of value, expected a tensor", strtok_r(name, "?", &(char *){0}));
  }
  size_t count = 0;
  for (; n < call->count; n += 2) {
    const char *option = text_in(&call->values[n]);
    if (!option) TYPE_ERROR("%s: argument %d is not the name of an option", function->name, n + 1);
    if (n + 1 == call->count) TYPE_ERROR("%.64s: got no value, expected one after its name", option);
    if (count == MOST_OPTIONS) TYPE_ERROR("%s: got more options than it has", function->name);
    options[count++] = option_in(option, &call->values[n + 1]);
  }
  run_function(&(Arguments){function, tensors, options, count, current_stream});
}

static int call_packed(const Function *function, const TVMFFIAny *values, int count) {
  static const char *const kinds[] = {
      [TVM_ATTN_TYPE_ERROR] = "TypeError", [TVM_ATTN_VALUE_ERROR] = "ValueError",
      [TVM_ATTN_MEMORY_ERROR] = "MemoryError", [TVM_ATTN_RUNTIME_ERROR] = "RuntimeError"};
  const tvm_attn_status status = attempt(run_packed, &(PackedCall){function, values, count});
  return status ? raise_in_ffi(kinds[status], message) : 0;
}

#define EXPORT(name, function)                                                                  \
  __attribute__((visibility("default")))                                                        \
  int __tvm_ffi_##name(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) { \
    return call_packed(&function, values, count);                                               \
  }

EXPORT(attention, ATTENTION)
EXPORT(varlen_attention, VARLEN_ATTENTION)
EXPORT(attention_backward, ATTENTION_BACKWARD)
EXPORT(quantized_attention, QUANTIZED_ATTENTION)
EXPORT(decode, DECODE)
EXPORT(paged_attention, PAGED_ATTENTION)
EXPORT(write_cache, WRITE_CACHE)
