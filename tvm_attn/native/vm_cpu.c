// The part of `vm.c` that runs a CPU kernel, on the threads that the rest of the model uses.

// TVM fills this in when it loads the module.
__attribute__((weak)) int (*__TVMBackendParallelLaunch)(Share, void *, int);

typedef struct { void (*body)(void *); void *data; } Work;

static int do_work(int id, Group *group, void *work) {
  ((Work *)work)->body(((Work *)work)->data);
  return 0;
}

static void tvm_team(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  __TVMBackendParallelLaunch(do_work, &(Work){body, data}, 0);
}

static int count_threads(int id, Group *group, void *count) {
  if (!id) *(int64_t *)count = group->count;
  return 0;
}

static const char *check_machine(void) {
  return CPU_FITS ? NULL : "this CPU lacks instructions that the kernel was built for";
}

static Runner runner_on(DLDevice device) {
  Runner runner = {run_on_cpu, tvm_team, 1};
  if (__TVMBackendParallelLaunch) __TVMBackendParallelLaunch(count_threads, &runner.threads, 0);
  return runner;
}
