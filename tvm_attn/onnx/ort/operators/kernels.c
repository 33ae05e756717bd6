// Picks the best of the library's kernels that this CPU runs, and loads it.

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

// A forked child lacks the thread that may have held the lock.
static void renew_lock(void) { loading = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, renew_lock); }

static int computes(const Embedded *x, const Spec *spec) {
  return x->op == spec->op && x->type == spec->type && x->head_dim == spec->head_dim &&
         x->value_dim == spec->value_dim && x->mask == spec->mask && x->softcap == spec->softcap;
}

// A kernel takes a thread for each SERIAL_WORK, which is what it costs to wake one. A session's
// threads spin between the nodes, so a node may lend its next parallel loop more of them.
enum { SPINNING_GAIN = 4 };
static _Thread_local int lends_more_threads;

static int launch_in_session(Share share, void *closure, int requested) {
  if (lends_more_threads) words.most_threads *= SPINNING_GAIN;
  lends_more_threads = 0;
  return tvm_attn_parallel_launch(share, closure, requested);
}

static const char *load_once(const Embedded *embedded) {
  if (LOADED[embedded - EMBEDDED]) return NULL;
  Kernel *kernel = malloc(sizeof *kernel);
  if (!kernel) return "out of memory";
  const char *failure = load_kernel(kernel, embedded->code, embedded->end - embedded->code);
  if (failure) {
    free(kernel);
    return failure;
  }
  provide(kernel->library, "__TVMBackendParallelLaunch", launch_in_session);
  LOADED[embedded - EMBEDDED] = kernel;
  return NULL;
}

// A node calls this when it is made, so a session that cannot run does not start.
static const Kernel *embedded_kernel(const Spec *spec) {
  const int best = highest_allowed();
  if (best == ABSENT) VALUE_ERROR("%s", message);
  const Embedded *lowest = NULL;
  for (const Embedded *x = EMBEDDED; x->code; x++) {
    if (!computes(x, spec)) continue;
    lowest = x;
    if (x->tier > best || !cpu_runs(x->tier)) continue;
    pthread_mutex_lock(&loading);
    const char *failure = load_once(x);
    pthread_mutex_unlock(&loading);
    if (failure) RUNTIME_ERROR("%s", failure);
    return LOADED[x - EMBEDDED];
  }
  if (!lowest) VALUE_ERROR("this library has no kernel for the node; rewrite the model again");
  VALUE_ERROR("the model was rewritten for %s, which does not run here; rewrite it with --target x86",
              TARGETS[lowest->tier]);
}

static Runner runner_on(const Kernel *kernel, int64_t threads) {
  return (Runner){&CPU, .kernel = kernel, .team = session_team, .threads = threads, .device = {kDLCPU}};
}
