// A call's tensors and named options.

enum { MOST_TENSORS = 16, MOST_THREADS = 1024 };

// `tensors` and `options` are lists of names, separated by spaces. "name?" may be left out.
typedef struct { const char *name, *tensors, *options; void (*run)(void); } Function;

typedef struct {
  const Function *function;
  const DLTensor *const *tensors;
  const tvm_attn_option *options;
  size_t option_count;
  void *(*current_stream)(int32_t device_type, int32_t device);  // the host's, or NULL
} Arguments;

// These are the current call's arguments, with a view of each tensor among them.
static _Thread_local struct {
  const Arguments *arguments;
  int count;
  View views[MOST_TENSORS];
  char names[MOST_TENSORS][24];
  DLDevice device;
} given;

// Returns NULL for an option that keeps its default.
static const tvm_attn_option *find_option(const char *name) {
  for (size_t n = 0; n < given.arguments->option_count; n++) {
    const tvm_attn_option *option = &given.arguments->options[n];
    if (!strcmp(option->name, name)) return option->kind == TVM_ATTN_NONE ? NULL : option;
  }
  return NULL;
}

// `kinds` has a bit for each kind that the option may have.
static const tvm_attn_option *option_of(const char *name, unsigned kinds, const char *expected) {
  static const char *const nouns[] = {
      "none", "a bool", "an integer", "a float", "a text", "a tensor", "a stream"};
  const tvm_attn_option *option = find_option(name);
  if (option && !(kinds & ONLY(option->kind)))
    TYPE_ERROR("%s: got %s, expected %s", name, nouns[option->kind], expected);
  return option;
}

static int64_t integer_option(const char *name, int64_t otherwise, int64_t low, int64_t high) {
  const tvm_attn_option *option = option_of(name, ONLY(TVM_ATTN_INT), "an integer");
  if (!option) return otherwise;
  if (option->integer >= low && option->integer <= high) return option->integer;
  if (high == INT64_MAX) VALUE_ERROR("%s: got %ld, expected %ld or more", name, option->integer, low);
  VALUE_ERROR("%s: got %ld, expected %ld to %ld", name, option->integer, low, high);
}

static int flag_option(const char *name, int otherwise) {
  const unsigned kinds = ONLY(TVM_ATTN_BOOL) | ONLY(TVM_ATTN_INT);
  const tvm_attn_option *option = option_of(name, kinds, "true or false");
  if (option && option->integer != 0 && option->integer != 1)
    TYPE_ERROR("%s: got %ld, expected true or false", name, option->integer);
  return option ? option->integer : otherwise;
}

static double real_option(const char *name, double otherwise) {
  const unsigned kinds = ONLY(TVM_ATTN_FLOAT) | ONLY(TVM_ATTN_INT);
  const tvm_attn_option *option = option_of(name, kinds, "a real number");
  if (!option) return otherwise;
  const double value = option->kind == TVM_ATTN_INT ? option->integer : option->real;
  require_finite(name, value, TYPE_FLOAT64);
  return value;
}

// Returns the text's place among the choices, of which the second may be NULL.
static int choice_option(const char *name, int otherwise, const char *first, const char *second) {
  const tvm_attn_option *option = option_of(name, ONLY(TVM_ATTN_TEXT), "a text");
  if (!option) return otherwise;
  if (!strcmp(option->pointer, first)) return 0;
  if (second && !strcmp(option->pointer, second)) return 1;
  VALUE_ERROR("%s: got '%.64s', expected '%s%s%s'", name, (const char *)option->pointer, first,
              second ? "' or '" : "", second ? second : "");
}

// The tensor is one of the function's own, or an option.
static View tensor_named(const char *name) {
  option_of(name, ONLY(TVM_ATTN_TENSOR), "a tensor");
  for (int n = 0; n < given.count; n++)
    if (!strcmp(given.views[n].name, name)) return given.views[n];
  return view_of(name, NULL);
}

// Fails unless a kernel can write the tensor without changing any other.
static void require_writable(const View *view) {
  if (!is_given(view)) return;
  if (overlaps_itself(view))
    VALUE_ERROR("%s: got a tensor whose elements overlap, expected distinct ones", view->name);
  for (const View *other = given.views; other < given.views + given.count; other++)
    if (other->name != view->name && overlap(view, other))
      VALUE_ERROR("%s: got a tensor that overlaps %s, expected separate memory", view->name,
                  other->name);
}

static Text device_text(DLDevice device) {
  Text found = {""};
  if (device.device_type == kDLCPU) APPEND(found, "the CPU");
  else if (device.device_type == kDLCUDA) APPEND(found, "cuda:%d", device.device_id);
  else APPEND(found, "a device of DLPack's type %d", device.device_type);
  return found;
}

static DLDevice device_of(const char *name, const DLTensor *tensor) {
  const DLDeviceType type = tensor->device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return (DLDevice){kDLCPU, 0};
  if (type == kDLCUDA) return tensor->device;
  VALUE_ERROR("%s: got a tensor on %s, expected one on the CPU or CUDA", name,
              device_text(tensor->device).text);
}

static void add_tensor(const char *name, const DLTensor *tensor) {
  if (given.count == MOST_TENSORS) TYPE_ERROR("%s: got a tensor, expected another kind", name);
  const DLDevice device = device_of(name, tensor);
  if (!given.count) given.device = device;
  if (memcmp(&device, &given.device, sizeof device))
    VALUE_ERROR("%s: got a tensor on %s, expected one on %s, as %s is", name,
                device_text(device).text, device_text(given.device).text, given.names[0]);
  given.views[given.count] = view_of(strcpy(given.names[given.count], name), tensor);
  given.count++;
}

static void check_options(const Arguments *arguments) {
  const Function *function = arguments->function;
  if (arguments->option_count && !arguments->options)
    TYPE_ERROR("options: got null, expected %zu options", arguments->option_count);
  for (size_t n = 0; n < arguments->option_count; n++) {
    const tvm_attn_option *option = &arguments->options[n];
    const char *name = option->name ? option->name : "";
    if (!is_listed(function->options, name))
      TYPE_ERROR("%s has no option '%.64s'; its options are: %s", function->name, name,
                 function->options);
    for (size_t m = 0; m < n; m++)
      if (!strcmp(arguments->options[m].name, name))
        TYPE_ERROR("%s: got two values, expected one", name);
    if ((unsigned)option->kind > TVM_ATTN_STREAM)
      TYPE_ERROR("%s: got the kind %d, expected a tvm_attn_kind", name, option->kind);
    if ((option->kind == TVM_ATTN_TEXT || option->kind == TVM_ATTN_TENSOR) && !option->pointer)
      TYPE_ERROR("%s: got a null pointer, expected a value", name);
  }
  given.arguments = arguments;
}

static int64_t default_threads(void) {
  const char *setting = getenv("OMP_NUM_THREADS");
  cpu_set_t cores;
  int64_t count = setting ? strtol(setting, NULL, 10) : 0;
  if (count < 1) count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  return count < MOST_THREADS ? count : MOST_THREADS;
}

static int64_t threads_option(void) {
  const int64_t threads = integer_option("threads", 0, 1, MOST_THREADS);
  return threads ? threads : default_threads();
}

// Checks what all functions have in common, and runs this one where its tensors are.
static void run_function(const void *data) {
  const Arguments *arguments = data;
  check_options(arguments);
  given.count = 0;
  char name[sizeof *given.names];
  for (int n = 0; name_at(arguments->function->tensors, n, name); n++) {
    char *mark = strchr(name, '?');
    if (mark) *mark = 0;
    if (arguments->tensors[n]) add_tensor(name, arguments->tensors[n]);
    else if (!mark) TYPE_ERROR("%s: got none, expected a tensor", name);
  }
  for (size_t n = 0; n < arguments->option_count; n++)
    if (arguments->options[n].kind == TVM_ATTN_TENSOR)
      add_tensor(arguments->options[n].name, arguments->options[n].pointer);
  Runner runner = {
      &CPU, find_in_bundle, .threads = threads_option(), .device = given.device, .keeps_outputs = 1};
  const tvm_attn_option *stream = option_of("stream", ONLY(TVM_ATTN_STREAM), "a stream");
  if (given.device.device_type == kDLCUDA) {
    runner.backend = &CUDA;
    if (stream) runner.stream = (void *)stream->pointer;
    else if (arguments->current_stream)
      runner.stream = arguments->current_stream(kDLCUDA, given.device.device_id);
  }
  open_runner(&runner);
  arguments->function->run();
}

static int64_t window_side(const char *name) {
  const int64_t bound = integer_option(name, UNBOUNDED, 0, INT64_MAX);
  return bound < UNBOUNDED ? bound : UNBOUNDED;
}

static Band band_option(int is_causal) {
  const Band band = {window_side("window_left"), window_side("window_right")};
  return is_causal ? (Band){band.left, 0} : band;
}

static Scores scores_option(void) {
  const Scores scores = {real_option("scale", NAN), real_option("softcap", 0)};
  if (find_option("softcap") && scores.softcap <= 0)
    VALUE_ERROR("softcap: got %g, expected a positive number, or none for no cap", scores.softcap);
  return scores;
}

static Layout layout_option(void) {
  return choice_option("layout", 0, "bhld", "blhd") ? BLHD : BHLD;
}

// A scale of quantized values counts in float32.
static float scale_option(const char *name) {
  if (!find_option(name)) TYPE_ERROR("%s: got none, expected a scale above 0", name);
  const double scale = real_option(name, 0);
  require_finite(name, scale, TYPE_FLOAT32);
  if ((float)scale <= 0) VALUE_ERROR("%s: got %g, expected a scale above 0", name, scale);
  return scale;
}
