// The entry of every kernel's file. It keeps a call with the wrong arguments from the kernel, which
// checks none of their types. The build defines TYPES as tvm-ffi's code for each parameter.

#include <stdint.h>

#include "ffi_error.h"

typedef struct { int32_t type, padding; int64_t bits; } Value;

__attribute__((visibility("hidden")))
int __tvm_ffi_unchecked(void *self, const Value *args, int32_t count, Value *result);

int __tvm_ffi_main(void *self, const Value *args, int32_t count, Value *result) {
  static const int8_t types[] = {TYPES};
  int fits = count == sizeof types;
  for (int n = 0; fits && n < count; n++) fits = args[n].type == types[n];
  if (fits) return __tvm_ffi_unchecked(self, args, count, result);
  return raise_in_ffi("TypeError", "this raw kernel of tvm-attn takes only pointers and numbers, "
                                   "from its launcher; call the bundle's tvm_attn.so with tensors");
}
