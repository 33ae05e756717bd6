// The custom operator "Attention" of the domain "tvm_attn". Its node's attribute "site" is a number
// that `tvm_attn_add_site` gave out, so a model file can never bring code or addresses of its own.
//
// ONNX Runtime's wheel has no headers. Its C API is a table of functions that only ever grows, so
// the few entries in use are named here by their places.

#include "attend.c"

enum { API_VERSION = 17, INVALID_ARGUMENT = 2, VARIADIC = 2 };
enum {
  CREATE_STATUS = 0, CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51,
  RANK = 61, DIMENSIONS = 62, TENSOR_INFO = 65, INTEGER_ATTRIBUTE = 86, INPUT_COUNT = 88,
  INPUT = 90, OUTPUT = 91, RELEASE_STATUS = 93, RELEASE_TENSOR_INFO = 99, PARALLEL_FOR = 274,
};

typedef void *Status;  // NULL for success
static void *const *api;
#define API(place, ...) ((Status (*)(__VA_ARGS__))api[place])
#define TRY(call) do { Status failed = (call); if (failed) return failed; } while (0)

static Status fail(const char *why) {
  return API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, why);
}

typedef struct Registered {
  Site site;
  Kernel kernel;
  int64_t threads, number;
  struct Registered *earlier;
} Registered;

static Registered *_Atomic newest;

// One thread at a time.
const char *tvm_attn_add_site(const Site *site, const void *code, int64_t bytes, int64_t threads,
                              int64_t *number) {
  Registered *one = malloc(sizeof *one);
  if (!one) return "out of memory";
  *one = (Registered){*site, {0}, threads, *number = newest ? newest->number + 1 : 0, newest};
  const char *failure = load_kernel(&one->kernel, code, bytes);
  if (failure) free(one);
  else newest = one;
  return failure;
}

static Status create(const void *op, const void *table, const void *info, Registered **found) {
  int64_t number;
  TRY(API(INTEGER_ATTRIBUTE, const void *, const char *, int64_t *)(info, "site", &number));
  for (*found = newest; *found; *found = (*found)->earlier)
    if ((*found)->number == number) return NULL;
  return fail("this node was made by tvm_attn.onnx.session in another process");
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

static Status read_input(const void *context, size_t place, Tensor *tensor, int64_t *shape) {
  void *value, *info;
  size_t rank;
  TRY(API(INPUT, const void *, size_t, void **)(context, place, &value));
  TRY(API(TENSOR_DATA, void *, char **)(value, &tensor->data));
  TRY(API(TENSOR_INFO, void *, void **)(value, &info));
  Status failed = API(RANK, void *, size_t *)(info, &rank);
  if (!failed && rank > MOST_AXES) failed = fail("an input has too many axes");
  if (!failed) failed = API(DIMENSIONS, void *, int64_t *, size_t)(info, shape, rank);
  API(RELEASE_TENSOR_INFO, void *)(info);
  tensor->rank = rank, tensor->shape = shape;
  return failed;
}

static Status compute(const Registered *one, void *context) {
  size_t count, expected = 3;
  for (int n = 0; n < EXTRAS; n++) expected += one->site.places[n] > 0;
  TRY(API(INPUT_COUNT, const void *, size_t *)(context, &count));
  if (count != expected) return fail("wrong number of inputs");
  Tensor inputs[MOST_INPUTS];
  int64_t shapes[MOST_INPUTS + 1][MOST_AXES];
  for (size_t n = 0; n < count; n++) TRY(read_input(context, n, &inputs[n], shapes[n]));
  Tensor result = {NULL, one->site.result_rank, shapes[count]};
  result_shape(&one->site, inputs, shapes[count]);
  void *value;
  TRY(API(OUTPUT, void *, size_t, const int64_t *, size_t, void **)(
      context, 0, result.shape, result.rank, &value));
  TRY(API(TENSOR_DATA, void *, char **)(value, &result.data));
  current_context = context;
  const Runner runner = {run_on_cpu, session_team, one->threads};
  const char *failure = attend(&one->site, &one->kernel, &runner, inputs, &result);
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
    .output_type = zero, .output_count = one, .destroy = zero, .input_kind = variadic,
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
