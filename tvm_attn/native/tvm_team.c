// Runs kernels on TVM's threads, which the rest of a Relax model uses too. The file that includes
// this defines TVM_LAUNCH as TVM's function that starts them.

static int work_on_tvm_thread(int id, Group *group, void *work) {
  do_work(work);
  return 0;
}

static void tvm_team(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  TVM_LAUNCH(work_on_tvm_thread, &(Work){body, data}, threads);
}

static int count_threads(int id, Group *group, void *count) {
  if (!id) *(int64_t *)count = group->count;
  return 0;
}

static Runner on_tvm_threads(const Kernel *kernel, DLDevice device) {
  Runner runner = {&CPU, .kernel = kernel, .team = tvm_team, .threads = 1, .device = device};
  if (TVM_LAUNCH) TVM_LAUNCH(count_threads, &runner.threads, 0);
  return runner;
}
