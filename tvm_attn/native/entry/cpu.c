// The entry's back end for the CPU.

// A host that lends its threads passes this to each, since its callbacks take only one pointer.
typedef struct { void (*body)(void *); void *data; } Work;

static void do_work(const Work *work) { work->body(work->data); }

static void do_nothing(void) {}

static void *allocate_on_cpu(int64_t bytes) {
  void *memory = aligned_alloc(64, bytes / 64 * 64 + 64);
  if (!memory) MEMORY_ERROR();
  return memory;
}

static void clear_on_cpu(void *memory, int64_t bytes) { memset(memory, 0, bytes); }
static void upload_on_cpu(void *memory, int64_t word) { memcpy(memory, &word, sizeof word); }

static float from_bits(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

static double read_float(const char *at, int type) {
  if (type == TYPE_FLOAT64) return *(const double *)at;
  if (type == TYPE_FLOAT32) return *(const float *)at;
  const uint32_t bits = *(const uint16_t *)at;
  if (type == TYPE_BFLOAT16) return from_bits(bits << 16);
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent ? from_bits((exponent + 112) << 23 | fraction << 13) : fraction * 0x1p-24;
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

static void copy_from_axis(const View *target, char *to, const View *source, char *from, int axis) {
  if (axis == source->rank) {
    if (target->type == source->type) memcpy(to, from, source->item_bytes);
    else *(double *)to = read_float(from, source->type);
    return;
  }
  const int64_t to_step = target->strides[axis] * target->item_bytes;
  const int64_t from_step = source->strides[axis] * source->item_bytes;
  for (int64_t n = 0; n < source->shape[axis]; n++)
    copy_from_axis(target, to + n * to_step, source, from + n * from_step, axis + 1);
}

static void copy_on_cpu(const View *target, const View *source) {
  copy_from_axis(target, target->data, source, source->data, 0);
}

static int run_on_cpu(const Kernel *kernel, int op, const void *values, int is_large,
                      int may_refuse) {
  const int own = OPERATORS[op].count - COMMON_PARAMETERS;
  int64_t memory[sizeof(Call) / sizeof(int64_t) + own];
  Call *call = (Call *)memory;
  *call = (Call){kernel->entry, OPERATORS[op].types, OPERATORS[op].count, kernel->scratch_bytes,
                 request.runner.team, is_large ? request.runner.threads : 1};
  memcpy(call->values, values, own * sizeof(int64_t));
  const int64_t status = tvm_attn_call(call);
  if (status == OUT_OF_MEMORY) MEMORY_ERROR();
  if (status < 0) RUNTIME_ERROR("the %s kernel failed", OPERATORS[op].name);
  return !status;
}

static const Backend CPU = {
    .open = do_nothing, .close = do_nothing, .allocate = allocate_on_cpu, .free = free,
    .clear = clear_on_cpu, .upload = upload_on_cpu, .copy = copy_on_cpu, .run = run_on_cpu};
