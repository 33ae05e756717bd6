// One call of the entry: where it runs, what it holds, and how it fails.

enum { ABSENT = -1 };  // as a type code
enum { MOST_AXES = 8, MOST_TEMPORARIES = 24 };

typedef struct {
  const char *name;  // NULL for a tensor that was not given
  char *data;
  DLDataType dtype;
  int type, rank;  // `type` is the kernels' code for the dtype, or ABSENT.
  int64_t item_bytes, shape[MOST_AXES], strides[MOST_AXES];
} View;

// These are the fields of a `KernelSpec` that a call chooses.
// Unless V has K's type, `value_type` is its code plus 1. A cache of uint8 holds 4 bits.
typedef struct { int op, type, head_dim, value_dim, mask, softcap, dropout, mixed, value_type; } Spec;

// What differs between the CPU and a GPU. Only `close` and `free` never fail.
typedef struct {
  void (*open)(void), (*close)(void);
  void *(*allocate)(int64_t bytes);
  void (*free)(void *memory);
  void (*clear)(void *memory, int64_t bytes);
  void (*upload)(void *memory, int64_t word);
  void (*copy)(const View *target, const View *source);
  // It returns whether the kernel accepted its input.
  int (*run)(const Kernel *kernel, int op, const void *values, int is_large, int may_refuse);
} Backend;

// What differs between the hosts of the entry.
typedef struct {
  const Backend *backend;
  const Kernel *(*find)(const Spec *);  // A host without this has just the one `kernel`.
  const Kernel *kernel;
  OpenMP team;
  int64_t threads;
  DLDevice device;
  void *stream;
  int keeps_outputs;  // They have to stay as they were after an error. A graph just drops them.
} Runner;

static _Thread_local struct {
  jmp_buf start;
  tvm_attn_status status;
  Runner runner;
  int is_open, temporary_count;
  void *temporaries[MOST_TEMPORARIES];
} request;

// Ends the request, whose `attempt` then returns. A caller must hold no lock and no memory but
// temporaries.
__attribute__((format(printf, 2, 3), noreturn))
static void fail_request(tvm_attn_status status, const char *format, ...) {
  char text[sizeof message];  // An argument may be the message itself.
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  strcpy(message, text);
  request.status = status;
  longjmp(request.start, 1);
}

#define TYPE_ERROR(...) fail_request(TVM_ATTN_TYPE_ERROR, __VA_ARGS__)
#define VALUE_ERROR(...) fail_request(TVM_ATTN_VALUE_ERROR, __VA_ARGS__)
#define RUNTIME_ERROR(...) fail_request(TVM_ATTN_RUNTIME_ERROR, __VA_ARGS__)
#define MEMORY_ERROR() fail_request(TVM_ATTN_MEMORY_ERROR, "out of memory")

static tvm_attn_status attempt(void (*work)(const void *), const void *arguments) {
  request.status = TVM_ATTN_OK;
  request.is_open = request.temporary_count = 0;
  if (!setjmp(request.start)) work(arguments);
  const Backend *backend = request.runner.backend;
  while (request.temporary_count) backend->free(request.temporaries[--request.temporary_count]);
  if (request.is_open) backend->close();
  return request.status;
}

// A request does this once, before it allocates or launches.
static void open_runner(const Runner *runner) {
  request.runner = *runner;
  runner->backend->open();
  request.is_open = 1;
}

static int on_gpu(void) { return request.runner.device.device_type == kDLCUDA; }

// The memory lasts until the request ends.
static void *temporary(int64_t bytes) {
  if (request.temporary_count == MOST_TEMPORARIES) MEMORY_ERROR();
  void *memory = request.runner.backend->allocate(bytes);
  return request.temporaries[request.temporary_count++] = memory;
}

static const Kernel *find_kernel(const Spec *spec) {
  if (request.runner.find) return request.runner.find(spec);
  if (spec->op == OP_COPY) VALUE_ERROR("a tensor's rows are not dense, or not aligned to 16 bytes");
  return request.runner.kernel;
}

// `values` is the operator's struct of parameters. Returns whether the kernel accepted them.
static int launch(const Spec *spec, const void *values, int is_large, int may_refuse) {
  return request.runner.backend->run(find_kernel(spec), spec->op, values, is_large, may_refuse);
}
