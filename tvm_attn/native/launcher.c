// Calls a kernel and runs its parallel loop: on PyTorch's OpenMP threads when given them, and
// otherwise on a pool of its own. TVM's pool pins its threads, which starves PyTorch's.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

// A graph's host lends its threads through a function like OpenMP's, which takes any count.
#ifndef TEAM_HAS_ANY_SIZE
#define TEAM_HAS_ANY_SIZE 0
#endif

enum { OUT_OF_MEMORY = -1, KERNEL_FAILED = -2 };
enum { COMMON_PARAMETERS = 5, KEPT_BYTES = 64 << 20, KEPT_BYTES_PER_THREAD = 4 << 20 };
enum { IDLE_YIELDS = 200 };  // a worker stays awake this long, in case calls come back to back

// The parts of tvm-ffi's and TVM's ABI that a kernel uses.
typedef struct { int32_t type, padding; int64_t bits; } Value;
typedef struct { void *barrier; int32_t count; } Group;
typedef int (*Entry)(void *self, const Value *args, int32_t count, Value *result);
typedef int (*Share)(int id, Group *group, void *closure);
typedef void (*OpenMP)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
  Entry entry;
  const int32_t *types;  // of all the kernel's parameters
  int64_t count, scratch_bytes;
  OpenMP openmp;
  int64_t threads;
  int64_t values[];  // of the parameters after the common ones
} Call;

typedef struct Job {
  Share share;
  void *closure;
  Group group;
  atomic_int next, finished, failed;
  struct Job *later;  // in the pool's queue
} Job;

static _Thread_local const Call *current_call;

// The two words that a kernel gets. It may limit the threads of its next parallel loop.
static _Thread_local struct { int64_t status, most_threads; } words;

static void run_share(Job *job, int id) {
  if (job->share(id, &job->group, job->closure)) job->failed = 1;
  job->finished++;  // the job may be gone after this
}

static void run_on_team(void *data) {
  Job *job = data;
  for (int id; (id = job->next++) < job->group.count;) run_share(job, id);
}

// The queue holds the jobs that have unclaimed shares, one for each calling thread.
static struct Pool {
  pthread_mutex_t lock;
  pthread_cond_t posted;
  Job *_Atomic queue;
  int workers;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0};

// The pool is locked, and the job is in its queue. The job leaves that with its last share.
static int claim(Job *job) {
  int id = job->next++;
  if (id < job->group.count - 1) return id;
  if (pool.queue == job) {
    pool.queue = job->later;
  } else {
    Job *earlier = pool.queue;
    while (earlier->later != job) earlier = earlier->later;
    earlier->later = job->later;
  }
  return id;
}

static void *work(void *unused) {
  for (;;) {
    for (int n = 0; n < IDLE_YIELDS && !pool.queue; n++) sched_yield();
    pthread_mutex_lock(&pool.lock);
    while (!pool.queue) pthread_cond_wait(&pool.posted, &pool.lock);
    Job *job = pool.queue;
    int id = claim(job);
    pthread_mutex_unlock(&pool.lock);
    run_share(job, id);
  }
  return unused;
}

static void post(Job *job) {
  pthread_mutex_lock(&pool.lock);
  pthread_t thread;
  while (pool.workers < job->group.count - 1 && !pthread_create(&thread, NULL, work, NULL)) {
    pthread_detach(thread);
    pool.workers++;
  }
  job->later = pool.queue;
  pool.queue = job;
  pthread_mutex_unlock(&pool.lock);
  for (int n = 1; n < job->group.count; n++) pthread_cond_signal(&pool.posted);
}

// The caller runs whatever no worker has claimed. So it never waits for a worker that is slow to
// wake, or busy with another thread's call.
static void run_on_pool(Job *job) {
  const int count = job->group.count;
  post(job);
  while (job->next < count) {
    pthread_mutex_lock(&pool.lock);
    int id = job->next < count ? claim(job) : -1;
    pthread_mutex_unlock(&pool.lock);
    if (id >= 0) run_share(job, id);
  }
  while (job->finished < count) sched_yield();
}

// The pool's threads inherit the caller's cores, and OpenMP may have bound the caller to one.
static int has_cores_for(int threads) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) >= threads;
}

// A traced call is planned for all its threads, but the caller runs every task itself, in order.
enum { LAUNCH, JOIN };  // as in `EVENTS` in parameters.py
// It is weak, since a host may link several launchers into one library.
__attribute__((weak)) void (*tvm_attn_observer)(int64_t event, void *counter, int64_t count);

static void run_traced(Job *job) {
  tvm_attn_observer(LAUNCH, NULL, job->group.count);
  job->group.count = 1;
  run_share(job, 0);
  tvm_attn_observer(JOIN, NULL, 0);
}

int tvm_attn_parallel_launch(Share share, void *closure, int requested) {
  (void)requested;
  const int64_t threads = current_call->threads, most = words.most_threads;
  const OpenMP team = current_call->openmp;
  words.most_threads = 0;
  Job job = {share, closure, {NULL, (int32_t)(most && most < threads ? most : threads)}, 0, 0, 0, NULL};
  if (tvm_attn_observer) run_traced(&job);
  else if (job.group.count == 1) run_share(&job, 0);
  else if (team && TEAM_HAS_ANY_SIZE) team(run_on_team, &job, job.group.count, 0);
  // OpenMP would stop the threads that a smaller team leaves out. So it wakes them all, which is
  // worth while only if most of them get work, or if the pool would lack cores.
  else if (team && (2 * job.group.count > threads || !has_cores_for(job.group.count)))
    team(run_on_team, &job, threads, 0);
  else run_on_pool(&job);
  return -job.failed;
}

// Each calling thread keeps its workspace for its next call, unless that is large. The limit never
// falls, or each small call would free the scratch memory of a large one's many threads.
static pthread_key_t workspace_key;
static _Thread_local size_t workspace_bytes, kept_bytes;

static char *resize_workspace(size_t bytes) {
  free(pthread_getspecific(workspace_key));
  char *memory = bytes ? aligned_alloc(64, bytes) : NULL;
  workspace_bytes = memory ? bytes : 0;
  pthread_setspecific(workspace_key, memory);
  return memory;
}

// Returns the kernel's status word, or one of the negative codes above.
int64_t tvm_attn_call(const Call *call) {
  const size_t scratch = call->threads * call->scratch_bytes;
  words.status = -1;  // a negative status asks for shared memory
  while (words.status < 0) {
    const size_t needed = scratch + (-words.status + 63) / 64 * 64;
    char *memory = pthread_getspecific(workspace_key);
    if (needed > workspace_bytes && !(memory = resize_workspace(needed))) return OUT_OF_MEMORY;
    const int64_t common[COMMON_PARAMETERS] = {
        call->threads, workspace_bytes - scratch, (intptr_t)memory, (intptr_t)(memory + scratch),
        (intptr_t)&words};
    Value args[call->count], result = {0, 0, 0};
    for (int n = 0; n < call->count; n++) {
      int64_t bits = n < COMMON_PARAMETERS ? common[n] : call->values[n - COMMON_PARAMETERS];
      args[n] = (Value){call->types[n], 0, bits};
    }
    words.status = words.most_threads = 0;
    current_call = call;
    if (call->entry(NULL, args, (int32_t)call->count, &result)) return KERNEL_FAILED;
  }
  const size_t of_threads = call->threads * KEPT_BYTES_PER_THREAD;
  const size_t limit = scratch + (of_threads > KEPT_BYTES ? of_threads : KEPT_BYTES);
  if (limit > kept_bytes) kept_bytes = limit;
  if (workspace_bytes > kept_bytes) resize_workspace(0);
  return words.status;
}

// A forked child has none of the parent's workers, and its locks may have been held.
static void forget_workers(void) {
  pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0};
}

__attribute__((constructor)) static void set_up(void) {
  pthread_key_create(&workspace_key, free);
  pthread_atfork(NULL, NULL, forget_workers);
}
