// ONNX Runtime's side: attributes, tensors and threads. These functions end the request if they fail.
//
// Its wheel has no headers. Its C API is a table of functions that only ever grows, so the few
// entries in use are named here by their places.

enum { API_VERSION = 17, INVALID_ARGUMENT = 2, VARIADIC = 2 };
enum {
  CREATE_STATUS = 0, ERROR_MESSAGE = 2, CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28,
  TENSOR_DATA = 51, ELEMENT_TYPE = 60, RANK = 61, DIMENSIONS = 62, TENSOR_INFO = 65, ALLOCATOR = 78,
  INTEGER_ATTRIBUTE = 86, INPUT_COUNT = 88, OUTPUT_COUNT = 89, INPUT = 90, OUTPUT = 91,
  RELEASE_STATUS = 93, RELEASE_VALUE = 96, RELEASE_TENSOR_INFO = 99, INTEGERS_ATTRIBUTE = 163,
  TENSOR_ATTRIBUTE = 236, PARALLEL_FOR = 274,
};
enum { FLOAT = 1, UINT8 = 2, INT8 = 3, INT32 = 6, INT64 = 7, BOOL = 9, FLOAT16 = 10, DOUBLE = 11,
       BFLOAT16 = 16 };
enum { MOST_THREADS = 1024 };

typedef void *Status;  // NULL for success
static void *const *api;
#define API(place, ...) ((Status (*)(__VA_ARGS__))api[place])

static Status failure_status(const char *why) {
  return API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, why);
}

static void require_success(Status status) {
  if (!status) return;
  (void)FAILURE("%s", (const char *)API(ERROR_MESSAGE, Status)(status));
  API(RELEASE_STATUS, Status)(status);
  VALUE_ERROR("%s", message);
}

// Returns the kernels' code for one of ONNX's types, or ABSENT.
static int type_code(int64_t type) {
  switch (type) {
    case FLOAT: return TYPE_FLOAT32;
    case DOUBLE: return TYPE_FLOAT64;
    case FLOAT16: return TYPE_FLOAT16;
    case BFLOAT16: return TYPE_BFLOAT16;
    case UINT8: return TYPE_UINT8;
    case INT8: return TYPE_INT8;
    case INT32: return TYPE_INT32;
    case INT64: return TYPE_INT64;
    case BOOL: return TYPE_BOOL;
    default: return ABSENT;
  }
}

static View view_of_value(const char *name, void *value) {
  if (!value) VALUE_ERROR("%s: got none, expected a tensor", name);
  void *data, *info;
  size_t rank = 0;
  int64_t shape[MOST_AXES];
  int type = 0;
  require_success(API(TENSOR_DATA, void *, void **)(value, &data));
  require_success(API(TENSOR_INFO, void *, void **)(value, &info));
  Status failed = API(RANK, void *, size_t *)(info, &rank);
  if (!failed && rank <= MOST_AXES)
    failed = API(DIMENSIONS, void *, int64_t *, size_t)(info, shape, rank);
  if (!failed) failed = API(ELEMENT_TYPE, void *, int *)(info, &type);
  API(RELEASE_TENSOR_INFO, void *)(info);
  require_success(failed);
  if (rank > MOST_AXES) VALUE_ERROR("%s: got %zu axes, expected at most %d", name, rank, MOST_AXES);
  if (type_code(type) == ABSENT) TYPE_ERROR("%s: got ONNX's type %d, which no kernel takes", name, type);
  return dense_view(name, data, type_code(type), rank, shape);
}

// Attributes come from a file, so each has its bounds.
typedef struct { const char *name; int64_t *values; size_t count; int64_t low, high; } Integers;

static void read_integers(const void *info, const Integers *listed, size_t attributes) {
  for (const Integers *x = listed; x < listed + attributes; x++) {
    size_t count = x->count;
    if (count == 1)
      require_success(API(INTEGER_ATTRIBUTE, const void *, const char *, int64_t *)(
          info, x->name, x->values));
    else
      require_success(API(INTEGERS_ATTRIBUTE, const void *, const char *, int64_t *, size_t *)(
          info, x->name, x->values, &count));
    int fits = count == x->count;
    for (size_t n = 0; n < count; n++) fits &= x->low <= x->values[n] && x->values[n] <= x->high;
    if (!fits) VALUE_ERROR("the attribute %s needs %zu of %ld to %ld", x->name, x->count, x->low, x->high);
  }
}

static double read_real(const void *info, const char *name) {
  void *allocator, *value;
  require_success(API(ALLOCATOR, void **)(&allocator));
  require_success(API(TENSOR_ATTRIBUTE, const void *, const char *, void *, void **)(
      info, name, allocator, &value));
  const View view = view_of_value(name, value);
  const int fits = view.type == TYPE_FLOAT64 && !view.rank;
  const double real = fits ? *(double *)view.data : 0;
  API(RELEASE_VALUE, void *)(value);
  if (!fits) VALUE_ERROR("the attribute %s is not one double", name);
  return real;
}

static int read_type(const void *info, const char *name, unsigned types) {
  int64_t type;
  read_integers(info, &(Integers){name, &type, 1, FLOAT, BFLOAT16}, 1);
  if (type_code(type) == ABSENT || !(types & ONLY(type_code(type))))
    VALUE_ERROR("the attribute %s names a type that no kernel takes", name);
  return type_code(type);
}

// ONNX Runtime does not tell how many threads it has. The count only says how finely work is cut.
static int64_t read_threads(const void *info) {
  int64_t threads;
  cpu_set_t cores;
  read_integers(info, &(Integers){"threads", &threads, 1, 0, MOST_THREADS}, 1);
  if (!threads) threads = sched_getaffinity(0, sizeof cores, &cores) ? MOST_THREADS : CPU_COUNT(&cores);
  return threads;
}

// The rest is about the run of a node that this thread is in.
static _Thread_local void *context;

static size_t count_of(int inputs_or_outputs) {
  size_t count;
  require_success(API(inputs_or_outputs, const void *, size_t *)(context, &count));
  return count;
}

static View input_at(size_t place, const char *name) {
  void *value = NULL;
  if (place < count_of(INPUT_COUNT))
    require_success(API(INPUT, const void *, size_t, void **)(context, place, &value));
  return view_of_value(name, value);
}

static View output_at(size_t place, const char *name, int type, int rank, const int64_t *shape) {
  void *value;
  require_success(API(OUTPUT, void *, size_t, const int64_t *, size_t, void **)(
      context, place, shape, rank, &value));
  const View view = view_of_value(name, value);
  require_tensor(&view, ONLY(type), "the node's result", rank, shape);
  return view;
}

// Runs the tasks on the session's threads. A task must not fail, and may run twice.
static void run_tasks(void (*task)(void *, size_t), void *data, size_t count, int is_large) {
  if (is_large) {
    Status failed = API(PARALLEL_FOR, const void *, void (*)(void *, size_t), size_t, size_t, void *)(
        context, task, count, 0, data);
    if (!failed) return;
    API(RELEASE_STATUS, Status)(failed);
  }
  for (size_t n = 0; n < count; n++) task(data, n);
}

static void work_on_session_thread(void *work, size_t share) { do_work(work); }

static void session_team(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  run_tasks(work_on_session_thread, &(Work){body, data}, threads, 1);
}
