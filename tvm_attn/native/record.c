// TVM_ATTN_RECORD for the kernels that a graph calls. The lines are those of
// `runtime/recording.py`, without the target, which no reader uses.

#include <fcntl.h>
#include <sys/file.h>

enum { MOST_RECORDED = 1024 };

typedef struct { int64_t batch, heads, kv_heads, queries, keys, causal; } RecordedShape;

static int bit_length(int64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

static void describe_call(char *line, size_t room, const Spec *spec, const RecordedShape *shape) {
  Text options = {""}, sizes = {"null"};
  if (spec->mask != ABSENT) APPEND(options, ", \"mask\": \"%s\"", dtype_text(DTYPES[spec->mask]).text);
  if (spec->softcap) APPEND(options, ", \"softcap\": true");
  if (shape)
    snprintf(sizes.text, sizeof sizes, "[%ld, %ld, %ld, %ld, %ld, %s]", shape->batch, shape->heads,
             shape->kv_heads, shape->queries, shape->keys, shape->causal ? "true" : "false");
  snprintf(line, room, "{\"format\": 1, \"spec\": {\"op\": \"%s\", \"dtype\": \"%s\", \"head_dim\": %d, "
           "\"value_dim\": %d%s}, \"shape\": %s}\n", OPERATORS[spec->op].name,
           dtype_text(DTYPES[spec->type]).text, spec->head_dim, spec->value_dim, options.text,
           sizes.text);
}

// Adds the whole line or nothing, under a lock, so that processes may share the file.
static int append_line(const char *path, const char *line) {
  static atomic_int has_warned;
  struct stat before;
  const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (file >= 0) flock(file, LOCK_EX);
  const int is_open = file >= 0 && !fstat(file, &before);
  const int is_written = is_open && write(file, line, strlen(line)) == (ssize_t)strlen(line);
  if (!is_written && !atomic_exchange(&has_warned, 1))
    fprintf(stderr, "tvm-attn: TVM_ATTN_RECORD: %s misses calls: %m\n", path);
  if (is_open && !is_written) (void)!ftruncate(file, before.st_size);
  if (file >= 0) {
    flock(file, LOCK_UN);  // Closing would leave it locked by a child that was forked meanwhile.
    close(file);
  }
  return is_written;
}

static uint64_t mixed_in(uint64_t hash, const void *bytes, size_t count) {
  for (size_t n = 0; n < count; n++) hash = (hash ^ ((const uint8_t *)bytes)[n]) * 0x100000001b3;
  return hash;
}

// A row kernel has no shape. Threads that race may write a line twice, which does no harm.
static void record_call(const Spec *spec, const RecordedShape *shape) {
  static _Atomic uint64_t seen[MOST_RECORDED];
  const char *path = getenv("TVM_ATTN_RECORD");
  if (!path || !*path) return;
  // Generating text makes a new length with every token, so similar ones count as one.
  RecordedShape kind = shape ? *shape : (RecordedShape){0};
  kind.queries = bit_length(kind.queries);
  kind.keys = bit_length(kind.keys);
  uint64_t hash = mixed_in(0xcbf29ce484222325, path, strlen(path));
  hash = mixed_in(mixed_in(hash, spec, sizeof *spec), &kind, sizeof kind) | 1;
  int n = 0;
  while (n < MOST_RECORDED && seen[n] && seen[n] != hash) n++;
  if (n == MOST_RECORDED || seen[n] == hash) return;
  char line[4 * sizeof(Text)];
  describe_call(line, sizeof line, spec, shape);
  if (append_line(path, line)) seen[n] = hash;
}
