// Checks the shapes of one attention in a graph, and calls its kernel. The Relax VM, a compiled
// model and ONNX Runtime all come through here. `header.py` writes "parameters.h".

#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/memfd.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launcher.c"
#include "parameters.h"

enum { STRIDED, PACKED, QUANTIZED };
enum { Q, K, V, OUT };
enum { SEQUENCE, HEAD, TOKEN, WIDTH };
enum { MASK, LENGTHS, POSITIONS, SINKS, Q_OFFSETS, K_OFFSETS, EXTRAS };
enum { TOP_LEFT, BOTTOM_RIGHT, DISTANCE };
enum { MOST_INPUTS = 3 + EXTRAS, MOST_AXES = 8 };

typedef struct { char *data; int64_t rank; const int64_t *shape; } Tensor;  // dense
typedef struct { void *library; Entry entry; int64_t scratch_bytes; } Kernel;

typedef struct {  // `Site.words`
  int64_t form, head_dim, value_dim, result_rank, item_bytes, mask_bytes, offset_types[2];
  int64_t axes[4][4];      // -1 stands for a size of 1
  int64_t places[EXTRAS];  // among the inputs; 0 if absent
  int64_t left, right, align, zeros[5];
  double scale, softcap, p_scale, out_factor;
} Site;

// Runs a kernel whose arguments are all set. It returns what `tvm_attn_call` does, or EXPLAINED
// once it has written the `message`.
enum { EXPLAINED = KERNEL_FAILED - 1 };
typedef struct Runner {
  int64_t (*run)(const struct Runner *, Call *);
  OpenMP team;
  int64_t threads, device;
} Runner;

static int64_t run_on_cpu(const Runner *runner, Call *call) {
  call->openmp = runner->team;
  return tvm_attn_call(call);
}

static _Thread_local char message[256];
#define FAILURE(...) (snprintf(message, sizeof message, __VA_ARGS__), message)

static void *take_memory(int device, int number, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, bytes / 64 * 64 + 64);
}

static int give_memory(int device, int number, void *memory) {
  free(memory);
  return 0;
}

static void provide(void *library, const char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}

// Loads a library from memory. This and the functions below return NULL, or what went wrong.
static const char *load_kernel(Kernel *kernel, const void *code, size_t bytes) {
  struct stat about;
  const int file = syscall(SYS_memfd_create, "tvm_attn", MFD_CLOEXEC);  // old headers lack it
  if (file < 0 || write(file, code, bytes) != (ssize_t)bytes || fstat(file, &about)) {
    if (file >= 0) close(file);
    return FAILURE("cannot load a kernel: %m");
  }
  // dlopen knows a library by its path, and descriptors recur. So the path spells the inode.
  char path[192] = "/proc/self/fd";
  for (uint64_t bits = about.st_ino; bits; bits >>= 1) strcat(path, bits & 1 ? "/." : "/");
  sprintf(path + strlen(path), "/%d", file);
  void *library = dlopen(path, RTLD_NOW);
  close(file);
  if (!library) return FAILURE("cannot load a kernel: %s", dlerror());
  provide(library, "__TVMBackendParallelLaunch", tvm_attn_parallel_launch);
  provide(library, "__TVMBackendAllocWorkspace", take_memory);
  provide(library, "__TVMBackendFreeWorkspace", give_memory);
  const int64_t *scratch = dlsym(library, SCRATCH_SYMBOL);
  *kernel = (Kernel){library, dlsym(library, ENTRY_SYMBOL), scratch ? *scratch : 0};
  return NULL;
}

static int64_t elements(const Tensor *tensor, int64_t first_axis) {
  int64_t count = 1;
  for (int64_t n = first_axis; n < tensor->rank; n++) count *= tensor->shape[n];
  return count;
}

typedef struct { int64_t size[4], stride[4]; } Layout;

static Layout layout_of(const Tensor *tensor, const int64_t *axes) {
  Layout layout;
  for (int n = 0; n < 4; n++) {
    const int is_there = axes[n] >= 0 && axes[n] < tensor->rank;
    layout.size[n] = is_there ? tensor->shape[axes[n]] : 1;
    layout.stride[n] = layout.size[n] == 1 ? 0 : elements(tensor, axes[n] + 1);
  }
  return layout;
}

static int64_t count_of(Layout x) { return x.size[0] * x.size[1] * x.size[2] * x.size[3]; }

static void result_shape(const Site *site, const Tensor *inputs, int64_t *shape) {
  Layout q = layout_of(&inputs[Q], site->axes[Q]);
  q.size[WIDTH] = site->value_dim;
  for (int n = 0; n < site->result_rank; n++) shape[n] = 1;
  for (int n = 0; n < 4; n++)
    if (site->axes[OUT][n] >= 0) shape[site->axes[OUT][n]] = q.size[n];
}

#define FOUR "[%ld, %ld, %ld, %ld]"
#define SIZES(x) x.size[0], x.size[1], x.size[2], x.size[3]

static const char *check_shapes(const Site *site, const Tensor *inputs, const Tensor *result) {
  const Layout q = layout_of(&inputs[Q], site->axes[Q]), k = layout_of(&inputs[K], site->axes[K]);
  const Layout v = layout_of(&inputs[V], site->axes[V]), out = layout_of(result, site->axes[OUT]);
  int fits = q.size[WIDTH] == site->head_dim && k.size[WIDTH] == site->head_dim &&
             v.size[WIDTH] == site->value_dim && out.size[WIDTH] == site->value_dim &&
             !memcmp(q.size, out.size, 3 * sizeof(int64_t)) && k.size[TOKEN] == v.size[TOKEN] &&
             k.size[HEAD] == v.size[HEAD] &&
             (k.size[HEAD] ? q.size[HEAD] % k.size[HEAD] == 0 : !q.size[HEAD]) &&
             (site->form != PACKED || q.size[SEQUENCE] == 1);
  for (int n = Q; n <= V; n++) {
    const Layout x = layout_of(&inputs[n], site->axes[n]);
    fits &= count_of(x) == elements(&inputs[n], 0);
    fits &= x.size[SEQUENCE] == 1 || x.size[SEQUENCE] == q.size[SEQUENCE];
  }
  if (fits) return NULL;
  return FAILURE("as [batch, heads, tokens, head size], q " FOUR ", k " FOUR " and v " FOUR
                 " do not fit together", SIZES(q), SIZES(k), SIZES(v));
}

static const char *set_mask(Parameters *p, const Tensor *mask) {
  const int64_t rank = mask->rank, axes[4] = {rank - 4, rank - 3, rank - 2, rank - 1};
  const Layout got = layout_of(mask, axes), full = {{p->batch, p->heads, p->queries, p->keys}};
  for (int n = 0; n < 4; n++)
    if (rank > 4 || (got.size[n] != 1 && got.size[n] != full.size[n]))
      return FAILURE("the mask " FOUR " does not broadcast to " FOUR, SIZES(got), SIZES(full));
  p->mask = mask->data;
  memcpy(&p->mask_stride0, got.stride, sizeof got.stride);
  return NULL;
}

static const char *set_offsets(Parameters *p, const Site *site, const Tensor *q, const Tensor *k) {
  if (q->rank != 1 || k->rank != 1 || q->shape[0] != k->shape[0] || !q->shape[0])
    return "the offsets of the queries and of the keys have to be two vectors of one length";
  p->batch = q->shape[0] - 1;
  p->q_offsets = q->data, p->q_offsets_type = site->offset_types[0], p->q_offsets_stride0 = 1;
  p->k_offsets = k->data, p->k_offsets_type = site->offset_types[1], p->k_offsets_stride0 = 1;
  return NULL;
}

// A kernel aligns the queries with the first key or with the last. Any other position of the first
// query is expressed by moving the window.
static void set_first_position(Parameters *p, const Site *site, int64_t position) {
  p->left = site->left - position, p->right = site->right + position;
}

static const char *launch(const Site *site, const Kernel *kernel, const Runner *runner,
                          const Parameters *p) {
  int64_t memory[(sizeof(Call) + sizeof *p) / sizeof(int64_t)];
  Call *call = (Call *)memory;
  const int64_t rows = p->heads * p->queries, fewest = p->kv_heads * FEWEST_ROWS;
  const double work = (double)p->batch * (rows > fewest ? rows : fewest) * p->keys *
                      (site->head_dim + site->value_dim);
  const size_t bytes = site->form == QUANTIZED ? sizeof *p : offsetof(Parameters, q_zero);
  *call = (Call){kernel->entry, PARAMETER_TYPES, COMMON_PARAMETERS + bytes / 8,
                 kernel->scratch_bytes, NULL, work > SERIAL_WORK ? runner->threads : 1};
  memcpy(call->values, p, bytes);
  const int64_t status = runner->run(runner, call);
  if (status == EXPLAINED) return message;
  if (status < 0) return status == OUT_OF_MEMORY ? "out of memory" : "the kernel failed";
  if (status && site->form == QUANTIZED) return "the mask gives NaN or +inf, which uint8 lacks";
  return status ? "offsets have to start at 0, never fall, and end at the number of tokens" : NULL;
}

// Keys past a length are never read, so each sequence gets a call of its own.
static const char *launch_each(const Site *site, const Kernel *kernel, const Runner *runner,
                               const Parameters *all, const Tensor *lengths, const Tensor *firsts) {
  const int64_t *length = lengths ? (int64_t *)lengths->data : NULL;
  const int64_t *first = firsts ? (int64_t *)firsts->data : NULL;
  const int is_shared = firsts && elements(firsts, 0) == 1;
  if ((lengths && elements(lengths, 0) != all->batch) ||
      (firsts && !is_shared && elements(firsts, 0) != all->batch))
    return FAILURE("expected a length for each of %ld sequences", all->batch);
  for (int64_t b = 0; length && b < all->batch; b++)
    if (length[b] < 0 || length[b] > all->keys)
      return FAILURE("sequence %ld has %ld keys, expected 0 to %ld", b, length[b], all->keys);
  const int64_t sequences = is_shared && !length ? all->batch : 1;
  for (int64_t b = 0; b < all->batch; b += sequences) {
    Parameters p = *all;
    p.batch = sequences;
    p.q += b * p.q_stride0 * site->item_bytes, p.out += b * p.out_stride0 * site->item_bytes;
    p.k += b * p.k_stride0 * site->item_bytes, p.v += b * p.v_stride0 * site->item_bytes;
    p.mask += b * p.mask_stride0 * site->mask_bytes;
    if (length) p.keys = length[b];
    if (first) set_first_position(&p, site, first[is_shared ? 0 : b]);
    const char *failure = launch(site, kernel, runner, &p);
    if (failure) return failure;
  }
  return NULL;
}

static const char *attend(const Site *site, const Kernel *kernel, const Runner *runner,
                          const Tensor *inputs, const Tensor *result) {
  const Tensor *extras[EXTRAS];
  for (int n = 0; n < EXTRAS; n++) extras[n] = site->places[n] ? &inputs[site->places[n]] : NULL;
  const char *failure = check_shapes(site, inputs, result);
  if (failure) return failure;
  const Layout q = layout_of(&inputs[Q], site->axes[Q]), k = layout_of(&inputs[K], site->axes[K]);
  Parameters p = {
      .q = inputs[Q].data, .k = inputs[K].data, .v = inputs[V].data, .out = result->data,
      .batch = q.size[SEQUENCE], .heads = q.size[HEAD], .kv_heads = k.size[HEAD],
      .queries = q.size[TOKEN], .keys = k.size[TOKEN], .left = site->left, .right = site->right,
      .bottom_right = site->align == BOTTOM_RIGHT, .keep_gain = 1, .scale = site->scale,
      .softcap = site->softcap, .p_scale = site->p_scale, .out_factor = site->out_factor};
  int64_t *strides[] = {&p.q_stride0, &p.k_stride0, &p.v_stride0, &p.out_stride0};
  for (int n = Q; n <= OUT; n++) {
    const Layout layout = layout_of(n == OUT ? result : &inputs[n], site->axes[n]);
    memcpy(strides[n], layout.stride, 3 * sizeof(int64_t));
  }
  memcpy(&p.q_zero, site->zeros, sizeof site->zeros);
  if (site->align == DISTANCE) set_first_position(&p, site, labs(p.keys - p.queries));
  if (extras[MASK] && (failure = set_mask(&p, extras[MASK]))) return failure;
  if (extras[Q_OFFSETS] && (failure = set_offsets(&p, site, extras[Q_OFFSETS], extras[K_OFFSETS])))
    return failure;
  if (extras[SINKS] && elements(extras[SINKS], 0) != p.heads)
    return FAILURE("expected a sink for each of %ld heads", p.heads);
  if (extras[SINKS]) p.sinks = extras[SINKS]->data;
  if (!elements(result, 0)) return NULL;
  if (!extras[LENGTHS] && !extras[POSITIONS]) return launch(site, kernel, runner, &p);
  return launch_each(site, kernel, runner, &p, extras[LENGTHS], extras[POSITIONS]);
}
