// A bundle's tvm_attn.so: the C API of tvm_attn.h, and the same functions for tvm-ffi.

#include "entry/entry.c"
#include "entry/cuda.c"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <sys/utsname.h>
#include <tvm/ffi/c_api.h>

#include "ffi_error.h"
#include "targets.h"

// Each part uses only those above it.
#include "module/files.c"
#include "module/words.c"
#include "module/tiers.c"
#include "module/bundle.c"
#include "module/arguments.c"
#include "module/prefill.c"
#include "module/cache.c"
#include "module/write.c"
#include "module/functions.c"
#include "module/ffi.c"
#include "module/model.c"
#include "module/model_run.c"
