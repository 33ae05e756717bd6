// Picks a call's kernel among the bundle's files, and loads it on first use.

typedef struct { Spec spec; int target; const char *file; int64_t size; uint32_t checksum; } Listed;

// It defines LISTED, with the best target first and a last entry that has no file.
#include "kernels.h"

static char folder[PATH_MAX];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

// A forked child lacks the thread that may have held the lock.
static void renew_lock(void) { loading = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

// The process may change its directory later, and this library's path may be relative.
__attribute__((constructor)) static void find_folder(void) {
  Dl_info about;
  char path[PATH_MAX];
  if (dladdr(folder, &about) && realpath(about.dli_fname, path)) strcpy(folder, dirname(path));
  pthread_atfork(NULL, NULL, renew_lock);
}

static int suits(int target) {
  if (on_gpu()) {
    const int major = current_gpu()->major;
    return target == TARGET_CUDA_SM90 ? major == 9 : target == TARGET_CUDA_SM80 && major >= 8;
  }
  const int best = highest_allowed();
  if (best == ABSENT) VALUE_ERROR("%s", message);
  return target <= best && cpu_has(target);
}

static int can_run(int target) { return suits(target) && (on_gpu() || cpu_runs(target)); }

static Text format_text(int op, int type) {
  const int is_cached = op == OP_DECODE || op == OP_PAGED_ATTENTION;
  return is_cached && type == TYPE_UINT8 ? (Text){"int4"} : dtype_text(DTYPES[type]);
}

__attribute__((noreturn)) static void refuse_missing(const Spec *spec) {
  int target = TARGET_COUNT - 1;
  while (target >= 0 && !suits(target)) target--;
  if (target < 0) VALUE_ERROR("got tensors on a GPU before sm80, expected sm80 or later");
  Text options = {""};
  if (spec->mask != ABSENT) APPEND(options, ",\"mask\":\"%s\"", dtype_text(DTYPES[spec->mask]).text);
  if (spec->softcap) APPEND(options, ",\"softcap\":true");
  if (spec->dropout) APPEND(options, ",\"dropout\":true");
  if (spec->mixed) APPEND(options, ",\"mixed\":true");
  if (spec->value_type)
    APPEND(options, ",\"value_dtype\":\"%s\"", format_text(spec->op, spec->value_type - 1).text);
  struct { char text[sizeof message]; } quoted = {""};  // for the shell
  for (const char *at = folder; *at; at++) {
    if (*at == '\'') APPEND(quoted, "'\\''");
    else APPEND(quoted, "%c", *at);
  }
  VALUE_ERROR("the bundle has no kernel for this call that runs here. Add it, and then restart this "
              "program:\ntvm-attn build --target %s --spec "
              "'{\"op\":\"%s\",\"dtype\":\"%s\",\"head_dim\":%d,\"value_dim\":%d%s}' -o '%s'",
              TARGETS[target], OPERATORS[spec->op].name, format_text(spec->op, spec->type).text,
              spec->head_dim, spec->value_dim, options.text, quoted.text);
}

static const char *load_listed(Kernel *kernel, const Listed *listed) {
  char path[sizeof folder + NAME_MAX + 1];
  snprintf(path, sizeof path, "%s/%s", folder, listed->file);
  const Content code = read_file(path);
  if (!code.bytes) return FAILURE("cannot read %s: %m", listed->file);
  const char *failure = NULL;
  if (code.size != listed->size || adler32(code.bytes, code.size) != listed->checksum)
    failure = FAILURE("%s does not match its checksum", listed->file);
  else
    failure = load_kernel(kernel, code.bytes, code.size);
  free(code.bytes);
  return failure;
}

static const Kernel *find_in_bundle(const Spec *spec) {
  static Kernel loaded[sizeof LISTED / sizeof *LISTED];
  const Listed *listed = LISTED;
  while (listed->file && (memcmp(&listed->spec, spec, sizeof *spec) || !can_run(listed->target)))
    listed++;
  if (!listed->file) refuse_missing(spec);
  Kernel *kernel = &loaded[listed - LISTED];
  pthread_mutex_lock(&loading);
  const char *failure = kernel->library ? NULL : load_listed(kernel, listed);
  pthread_mutex_unlock(&loading);
  if (failure) VALUE_ERROR("the bundle %s: %s", folder, failure);
  return kernel;
}
