// The one checked entry on tensors. A bundle's module, the Relax VM, a compiled model and ONNX
// Runtime each include this file. `header.py` writes "parameters.h" and "cuda_driver.h".

#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/memfd.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TEAM_HAS_ANY_SIZE 1
#include "launcher.c"
#include "module/tvm_attn.h"
#include "parameters.h"

// Each part uses only those above it. A host that runs on a GPU adds "entry/cuda.c".
#include "entry/loading.c"
#include "entry/request.c"
#include "entry/views.c"
#include "entry/overlap.c"
#include "entry/memory.c"
#include "entry/cpu.c"
#include "entry/refusals.c"
#include "entry/attention.c"
