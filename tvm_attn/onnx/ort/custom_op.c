// The custom operator "Attention" of the domain "tvm_attn". A node's attributes say all that it
// computes (`attributes.py`), so a saved graph means the same in any process. They come from a
// file, so they are checked, and they only choose among the kernels that the process has loaded.
//
// ONNX Runtime's wheel has no headers. Its C API is a table of functions that only ever grows, so
// the few entries in use are named here by their places.

#include "attend.c"

enum { API_VERSION = 17, INVALID_ARGUMENT = 2, VARIADIC = 2 };
enum {
  CREATE_STATUS = 0, CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51,
  ELEMENT_TYPE = 60, RANK = 61, DIMENSIONS = 62, TENSOR_INFO = 65,
  ALLOCATOR = 78, INTEGER_ATTRIBUTE = 86, INPUT_COUNT = 88, INPUT = 90, OUTPUT = 91,
  RELEASE_STATUS = 93, RELEASE_VALUE = 96, RELEASE_TENSOR_INFO = 99, INTEGERS_ATTRIBUTE = 163,
  TENSOR_ATTRIBUTE = 236, PARALLEL_FOR = 274,
};
enum { FLOAT = 1, UINT8 = 2, INT64 = 7, BOOL = 9, FLOAT16 = 10, DOUBLE = 11, BFLOAT16 = 16 };
enum { MOST_THREADS = 1024 };

typedef void *Status;  // NULL for success
static void *const *api;
#define API(place, ...) ((Status (*)(__VA_ARGS__))api[place])
#define TRY(call) do { Status failed = (call); if (failed) return failed; } while (0)

static Status fail(const char *why) {
  return API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, why);
}

typedef struct { int64_t element_type, mask_type, head_dim, value_dim, has_softcap; } KernelKey;
typedef struct Loaded { KernelKey key; Kernel kernel; struct Loaded *earlier; } Loaded;
typedef struct { Site site; KernelKey key; Kernel kernel; int64_t threads; } Node;

static Loaded *_Atomic newest;

// One thread at a time may call this.
const char *tvm_attn_add_kernel(const KernelKey *key, const void *code, int64_t bytes) {
  Loaded *one = malloc(sizeof *one);
  if (!one) return "out of memory";
  *one = (Loaded){.key = *key, .earlier = newest};
  const char *failure = load_kernel(&one->kernel, code, bytes);
  if (failure) free(one);
  else newest = one;
  return failure;
}

static Status read_value(void *value, Tensor *tensor, int64_t *shape, int *type) {
  void *info;
  size_t rank;
  TRY(API(TENSOR_DATA, void *, char **)(value, &tensor->data));
  TRY(API(TENSOR_INFO, void *, void **)(value, &info));
  Status failed = API(RANK, void *, size_t *)(info, &rank);
  if (!failed && rank > MOST_AXES) failed = fail("a tensor has too many axes");
  if (!failed) failed = API(DIMENSIONS, void *, int64_t *, size_t)(info, shape, rank);
  if (!failed) failed = API(ELEMENT_TYPE, void *, int *)(info, type);
  API(RELEASE_TENSOR_INFO, void *)(info);
  tensor->rank = rank, tensor->shape = shape;
  return failed;
}

static Status read_real(const void *info, const char *name, double *real) {
  void *allocator, *value;
  TRY(API(ALLOCATOR, void **)(&allocator));
  TRY(API(TENSOR_ATTRIBUTE, const void *, const char *, void *, void **)(
      info, name, allocator, &value));
  Tensor tensor;
  int64_t shape[MOST_AXES];
  int type;
  Status failed = read_value(value, &tensor, shape, &type);
  if (!failed && (type != DOUBLE || tensor.rank))
    failed = fail(FAILURE("the attribute %s is not one double", name));
  if (!failed) *real = *(double *)tensor.data;
  API(RELEASE_VALUE, void *)(value);
  return failed;
}

typedef struct { const char *name; int64_t *values; size_t count; int64_t low, high; } Integers;

static Status read_integers(const void *info, Integers x) {
  size_t count = x.count;
  if (count == 1) TRY(API(INTEGER_ATTRIBUTE, const void *, const char *, int64_t *)(
      info, x.name, x.values));
  else TRY(API(INTEGERS_ATTRIBUTE, const void *, const char *, int64_t *, size_t *)(
      info, x.name, x.values, &count));
  int fits = count == x.count;
  for (size_t n = 0; n < count; n++) fits &= x.low <= x.values[n] && x.values[n] <= x.high;
  if (fits) return NULL;
  return fail(FAILURE("the attribute %s needs %zu of %ld to %ld", x.name, x.count, x.low, x.high));
}

// Returns the kernels' code for one of ONNX's types.
static int type_code(int64_t type) {
  switch (type) {
    case DOUBLE: return TYPE_FLOAT64;
    case FLOAT16: return TYPE_FLOAT16;
    case BFLOAT16: return TYPE_BFLOAT16;
    case UINT8: return TYPE_UINT8;
    case BOOL: return TYPE_BOOL;
    default: return TYPE_FLOAT32;  // No kernel is loaded for any other.
  }
}

static Status read_attributes(const void *info, Node *node) {
  Site *site = &node->site;
  const Integers integers[] = {
      {"element_type", &node->key.element_type, 1, FLOAT, BFLOAT16},
      {"mask_type", &node->key.mask_type, 1, 0, BFLOAT16},
      {"head_dim", &site->head_dim, 1, 1, INT32_MAX},
      {"value_dim", &site->value_dim, 1, 1, INT32_MAX},
      {"result_rank", &site->result_rank, 1, 0, MOST_AXES},
      {"q_axes", site->axes[Q], 4, -1, MOST_AXES - 1},
      {"k_axes", site->axes[K], 4, -1, MOST_AXES - 1},
      {"v_axes", site->axes[V], 4, -1, MOST_AXES - 1},
      {"result_axes", site->axes[OUT], 4, -1, MOST_AXES - 1},
      {"mask_input", &site->places[MASK], 1, 0, MOST_INPUTS - 1},
      {"lengths_input", &site->places[LENGTHS], 1, 0, MOST_INPUTS - 1},
      {"positions_input", &site->places[POSITIONS], 1, 0, MOST_INPUTS - 1},
      {"sinks_input", &site->places[SINKS], 1, 0, MOST_INPUTS - 1},
      {"left", &site->left, 1, 0, UNBOUNDED},
      {"right", &site->right, 1, 0, UNBOUNDED},
      {"align", &site->align, 1, TOP_LEFT, DISTANCE},
      {"zero_points", site->levels.zeros, 5, 0, UINT8_MAX},
      {"threads", &node->threads, 1, 0, MOST_THREADS}};
  for (size_t n = 0; n < sizeof integers / sizeof *integers; n++)
    TRY(read_integers(info, integers[n]));
  TRY(read_real(info, "scale", &site->scores.scale));
  TRY(read_real(info, "softcap", &site->scores.softcap));
  TRY(read_real(info, "p_scale", &site->levels.p_scale));
  TRY(read_real(info, "out_factor", &site->levels.out_factor));
  site->type = type_code(node->key.element_type);
  site->types[MASK] = type_code(node->key.mask_type);
  site->types[LENGTHS] = site->types[POSITIONS] = TYPE_INT64;
  site->types[SINKS] = TYPE_FLOAT64;
  node->key.head_dim = site->head_dim;
  node->key.value_dim = site->value_dim;
  node->key.has_softcap = site->scores.softcap > 0;
  const int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
  if (!node->threads) node->threads = cores < MOST_THREADS ? cores : MOST_THREADS;
  return NULL;
}

static int is_consistent(const Node *node) {
  const Site *site = &node->site;
  int fits = !node->key.mask_type == !site->places[MASK];
  for (int n = 0; n < 4; n++) fits &= site->axes[OUT][n] < site->result_rank;
  for (int x = Q; x <= OUT; x++)
    for (int n = 0; n < 4; n++)
      for (int m = 0; m < n; m++)
        fits &= site->axes[x][n] < 0 || site->axes[x][n] != site->axes[x][m];
  return fits;
}

static Status create(const void *op, const void *table, const void *info, Node **made) {
  Node node = {0};
  TRY(read_attributes(info, &node));
  if (!is_consistent(&node)) return fail("the node's attributes contradict each other");
  const Loaded *found = newest;
  while (found && memcmp(&found->key, &node.key, sizeof node.key)) found = found->earlier;
  if (!found) return fail("this node's kernel is not loaded: use tvm_attn.onnx.session");
  node.kernel = found->kernel;
  if (!(*made = malloc(sizeof node))) return fail("out of memory");
  **made = node;
  return NULL;
}

typedef struct { void (*body)(void *); void *data; } Work;
static _Thread_local const void *current_context;

static void do_work(void *work, size_t share) { ((Work *)work)->body(((Work *)work)->data); }

static void session_team(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  Status failed = API(PARALLEL_FOR, const void *, void (*)(void *, size_t), size_t, size_t, void *)(
      current_context, do_work, threads, 0, &(Work){body, data});
  if (!failed) return;
  API(RELEASE_STATUS, Status)(failed);
  body(data);  // which runs whatever is left
}

static Status read_inputs(const Node *node, const void *context, Tensor *inputs,
                          int64_t (*shapes)[MOST_AXES]) {
  const int64_t *places = node->site.places;
  const int64_t extra_types[EXTRAS] = {
      [MASK] = node->key.mask_type, [LENGTHS] = INT64, [POSITIONS] = INT64, [SINKS] = DOUBLE};
  int64_t types[MOST_INPUTS] = {0};
  size_t count, expected = 3;
  for (int n = 0; n < EXTRAS; n++) {
    expected += places[n] > 0;
    types[places[n]] = extra_types[n];
  }
  types[Q] = types[K] = types[V] = node->key.element_type;
  TRY(API(INPUT_COUNT, const void *, size_t *)(context, &count));
  if (count != expected) return fail("wrong number of inputs");
  for (size_t n = 0; n < count; n++) {
    void *value;
    int type;
    TRY(API(INPUT, const void *, size_t, void **)(context, n, &value));
    if (!value) return fail("an input is missing");
    TRY(read_value(value, &inputs[n], shapes[n], &type));
    if (type != types[n]) return fail(FAILURE("input %zu is not what the attributes say", n));
  }
  return NULL;
}

static Status compute(const Node *node, void *context) {
  Tensor inputs[MOST_INPUTS], result;
  int64_t shapes[MOST_INPUTS][MOST_AXES], shape[MOST_AXES];
  TRY(read_inputs(node, context, inputs, shapes));
  result_shape(&node->site, inputs, shape);
  void *value;
  int type;
  TRY(API(OUTPUT, void *, size_t, const int64_t *, size_t, void **)(
      context, 0, shape, node->site.result_rank, &value));
  TRY(read_value(value, &result, shape, &type));
  if (type != node->key.element_type) return fail("the output is not what the attributes say");
  current_context = context;
  const Runner runner = {
      &CPU, .kernel = &node->kernel, .team = session_team, .threads = node->threads,
      .device = {kDLCPU, 0}};
  const char *failure = attend(&node->site, &runner, inputs, &result);
  return failure ? fail(failure) : NULL;
}

static const char *name(void) { return "Attention"; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t variadic(void) { return VARIADIC; }
static size_t last_version(void) { return INT32_MAX; }

// Any number of inputs and outputs, of any types, in ordinary memory.
static const struct {
  uint32_t version;
  void *create_unchecked, *name, *provider, *input_type, *input_count, *output_type, *output_count;
  void *compute_unchecked, *destroy, *input_kind, *output_kind, *input_memory;
  void *fewest_inputs, *inputs_are_alike, *fewest_outputs, *outputs_are_alike;
  void *create, *compute, *infer_shapes, *first_version, *last_version;
} operator = {
    .version = API_VERSION, .name = name, .provider = zero, .input_type = zero, .input_count = one,
    .output_type = zero, .output_count = one, .destroy = free, .input_kind = variadic,
    .output_kind = variadic, .input_memory = zero, .fewest_inputs = one, .inputs_are_alike = zero,
    .fewest_outputs = one, .outputs_are_alike = zero, .create = create, .compute = compute,
    .first_version = one, .last_version = last_version};

Status RegisterCustomOps(void *options, void *const *(*const *base)(uint32_t)) {
  static void *domain;
  api = base[0](API_VERSION);
  if (!domain) {
    TRY(API(CREATE_DOMAIN, const char *, void **)("tvm_attn", &domain));
    TRY(API(ADD_TO_DOMAIN, void *, const void *)(domain, &operator));
  }
  return API(ADD_DOMAIN, void *, void *)(options, domain);
}
