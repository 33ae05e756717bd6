// The attention that TVM's paged cache asks for, as calls of this library's kernels.
// "cache.h" defines TYPE and HEAD_DIM.

#include "cache.h"

#include "entry/entry.c"
#include "builds.c"

#include <tvm/ffi/c_api.h>

__attribute__((weak)) int TVMBackendParallelLaunch(Share, void *, int);
#define TVM_LAUNCH TVMBackendParallelLaunch
#include "tvm_team.c"

EMBED_BUILDS(paged_builds);
EMBED_BUILDS(masked_builds);
static Kernel paged_kernel, masked_kernel;
static char load_failure[sizeof message];
// TVM's lse for a row with no keys. Its merge would make NaN of two rows at -inf.
static const float NO_KEYS = -5e4;

// Each of TVM's functions leaves out the tensors that it does not have.
typedef struct {
  const DLTensor *q, *q_indptr, *out, *lse;
  const DLTensor *k, *v, *kv_indptr;                                // the new tokens' own keys
  const DLTensor *pages, *page_indptr, *page_values, *length_info;  // or those in the cache
  const DLTensor *tree_indptr, *tree_order;
  int64_t causal, window;
  double sm_scale;
} Request;

static int32_t *integers(const View *view) { return (int32_t *)view->data; }

static View index_vector(const char *name, const DLTensor *tensor, int64_t size) {
  const View view = view_of(name, tensor);
  REQUIRE(&view, ONLY(TYPE_INT32), "a vector", size);
  return view;
}

// Returns where each sequence's part of `total` items starts.
static View offsets_into(const char *name, const DLTensor *tensor, int64_t batch, int64_t total) {
  const View offsets = index_vector(name, tensor, batch + 1);
  explain_offsets(&offsets, total);
  return offsets;
}

// Here each new token is a page of its own.
static void set_new_keys(Cache *cache, const Request *r, const View *lengths) {
  const View k = view_of("k", r->k), v = view_of("v", r->v);
  REQUIRE(&k, ONLY(TYPE), "[T, Hkv, D]", ANY, ANY, HEAD_DIM);
  require_like(&v, &k, "[T, Hkv, D]");
  const View offsets = offsets_into("kv_indptr", r->kv_indptr, cache->batch, k.shape[0]);
  const int32_t *starts = integers(&offsets);
  for (int64_t b = 0; b < cache->batch; b++) {
    integers(lengths)[b] = starts[b + 1] - starts[b];
    if (integers(lengths)[b] > cache->keys) cache->keys = integers(lengths)[b];
  }
  const View table = new_view(TYPE_INT32, 2, (int64_t[]){cache->batch, cache->keys});
  for (int64_t b = 0; b < cache->batch; b++)
    for (int64_t n = 0; n < cache->keys; n++) integers(&table)[b * cache->keys + n] = starts[b] + n;
  cache->pages = k.shape[0];
  cache->kv_heads = k.shape[1];
  cache->page_size = 1;
  PUT(cache->k, k);
  PUT(cache->v, v);
  PUT(cache->page_table, table);
}

// TVM's pool is [pages, 2, Hkv, slots, D]. Once a window has slid, a sequence keeps its first
// `sinks` slots and goes on at the slot `start`. Each slot then counts as a page of its own.
static void set_cached_keys(Cache *cache, const Request *r, const View *lengths) {
  const int64_t batch = cache->batch;
  const View pool = view_of("pages", r->pages), info = view_of("length_info", r->length_info);
  REQUIRE(&pool, ONLY(TYPE), "[pages, 2, Hkv, slots, D]", ANY, 2, ANY, ANY, HEAD_DIM);
  const int slides = info.rank == 2;
  if (slides) REQUIRE(&info, ONLY(TYPE_INT32), "[3, B]", 3, batch);
  else REQUIRE(&info, ONLY(TYPE_INT32), "[B]", batch);
  const View listed = index_vector("page_values", r->page_values, ANY);
  const View offsets = offsets_into("page_indptr", r->page_indptr, batch, listed.shape[0]);
  const int64_t slots = pool.shape[3], page_rows = 2 * pool.shape[2] * slots;
  int64_t sinks[batch], start[batch];
  int has_gaps = 0;
  for (int64_t b = 0; b < batch; b++) {
    const int64_t pages = integers(&offsets)[b + 1] - integers(&offsets)[b];
    const int64_t last = integers(&info)[b], end = pages ? (pages - 1) * slots + last : 0;
    start[b] = slides && pages ? integers(&info)[batch + b] : 0;
    sinks[b] = slides && pages ? integers(&info)[2 * batch + b] : 0;
    const int64_t length = end - start[b] + sinks[b];
    if (last < 0 || last > slots || start[b] < 0 || sinks[b] < 0 || length < 0 || length > pages * slots)
      VALUE_ERROR("length_info: sequence %ld does not fit its %ld pages", b, pages);
    integers(lengths)[b] = length;
    if (length > cache->keys) cache->keys = length;
    has_gaps |= start[b] != sinks[b];
  }

  const int64_t unit = has_gaps ? 1 : slots, width = (cache->keys + unit - 1) / unit;
  const View table = new_view(TYPE_INT64, 2, (int64_t[]){batch, width});
  for (int64_t b = 0; b < batch; b++) {
    const int32_t *own = integers(&listed) + integers(&offsets)[b];
    int64_t *row = (int64_t *)table.data + b * width;
    for (int64_t n = 0; n * unit < integers(lengths)[b]; n++) {
      const int64_t slot = n < sinks[b] ? n : n - sinks[b] + start[b];
      row[n] = has_gaps ? own[slot / slots] * page_rows + slot % slots : own[n];
    }
  }
  cache->pages = has_gaps ? (pool.shape[0] - 1) * page_rows + slots : pool.shape[0];
  cache->kv_heads = pool.shape[2];
  cache->page_size = unit;
  View half = dense_view("pages", pool.data, TYPE, 4, (int64_t[]){1, pool.shape[2], slots, HEAD_DIM});
  half.strides[0] = has_gaps ? HEAD_DIM : page_rows * HEAD_DIM;
  PUT(cache->k, half);
  half.data += element_count(&half) * half.item_bytes;
  PUT(cache->v, half);
  PUT(cache->page_table, table);
}

static void run_kernel(const Kernel *kernel, int op, const Decode *p) {
  const double rows = fmax((double)p->heads * p->queries,
                           (double)p->cache.batch * p->cache.kv_heads * FEWEST_DECODE_ROWS);
  if (!CPU.run(kernel, op, p, rows * p->cache.keys * 2 * HEAD_DIM > SERIAL_WORK, 1))
    VALUE_ERROR("got a page outside the pool");
}

// A query sees the keys before its tree, and its ancestors, whose ranges of nodes hold its own.
static void mask_by_tree(char *mask, const Decode *p, const int32_t (*order)[2], int64_t nodes) {
  const int64_t keys = p->cache.keys, older = keys - nodes;
  if (nodes < p->queries) VALUE_ERROR("got a tree of %ld nodes for %ld queries", nodes, p->queries);
  for (int64_t i = 0; i < p->queries; i++) {
    const int32_t own = order[nodes - p->queries + i][0];
    for (int64_t j = 0; j < keys; j++)
      *mask++ = j < older || (order[j - older][0] <= own && own < order[j - older][1]);
  }
}

// The queries come after all the keys, and each sees those within `window` tokens of itself.
static void mask_by_window(char *mask, const Decode *p, int64_t window) {
  for (int64_t i = 0; i < p->queries; i++)
    for (int64_t j = 0; j < p->cache.keys; j++) *mask++ = p->cache.keys + i - j < window;
}

// `paged_attention` has neither rule: its trees and windows hold the queries' own keys, and no
// older ones. So each sequence is a call of `decode` with a mask.
static void run_masked(const Request *r, const Decode *all, const int32_t *starts,
                       const int32_t *lengths) {
  const int64_t batch = all->cache.batch, item_bytes = DTYPES[TYPE].bits / 8;
  const View order = view_of("tree_order", r->tree_order);
  View trees = {0};
  if (is_given(&order)) {
    REQUIRE(&order, ONLY(TYPE_INT32), "[nodes, 2]", ANY, 2);
    trees = offsets_into("tree_indptr", r->tree_indptr, batch, order.shape[0]);
  }
  int64_t most_pairs = 0;
  for (int64_t b = 0; b < batch; b++)
    most_pairs = fmax(most_pairs, (double)(starts[b + 1] - starts[b]) * lengths[b]);
  char *mask = temporary(most_pairs);
  for (int64_t b = 0; b < batch; b++) {
    Decode p = *all;
    p.queries = starts[b + 1] - starts[b];
    if (!p.queries) continue;
    p.cache.batch = 1;
    p.cache.keys = lengths[b];
    p.cache.lengths[0] += b * sizeof *lengths;
    p.cache.page_table[0] += b * p.cache.page_table[2] * DTYPES[p.cache.page_table[1]].bits / 8;
    p.q[0] += starts[b] * p.heads * HEAD_DIM * item_bytes;
    p.out[0] += starts[b] * p.heads * HEAD_DIM * item_bytes;
    p.lse[0] += starts[b] * sizeof(float);
    p.right = UNBOUNDED;
    if (is_given(&order)) {
      const int32_t *first = integers(&trees) + b;
      mask_by_tree(mask, &p, (void *)(integers(&order) + 2 * first[0]), first[1] - first[0]);
    } else {
      mask_by_window(mask, &p, r->window);
    }
    PUT(p.mask, dense_view("mask", mask, TYPE_BOOL, 4, (int64_t[]){1, 1, p.queries, lengths[b]}));
    run_kernel(&masked_kernel, OP_DECODE, &p);
  }
}

static void load(void) {
  const char *failure = load_best(&paged_kernel, &paged_builds);
  if (!failure) failure = load_best(&masked_kernel, &masked_builds);
  if (failure) strcpy(load_failure, failure);
}

// Without `q_indptr`, each sequence has one query.
static View query_offsets(const Request *r, int64_t tokens) {
  if (r->q_indptr) return offsets_into("q_indptr", r->q_indptr, r->q_indptr->shape[0] - 1, tokens);
  const View offsets = new_view(TYPE_INT32, 1, (int64_t[]){tokens + 1});
  for (int64_t n = 0; n <= tokens; n++) integers(&offsets)[n] = n;
  return offsets;
}

static void attend(const void *arguments) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  const Request *r = arguments;
  pthread_once(&once, load);
  if (*load_failure) RUNTIME_ERROR("%s", load_failure);
  if (r->q->device.device_type != kDLCPU) VALUE_ERROR("got a cache on a GPU, expected the CPU");
  const Runner runner = on_tvm_threads(NULL, r->q->device);
  open_runner(&runner);
  const View q = view_of("q", r->q), out = view_of("out", r->out), lse = view_of("lse", r->lse);
  REQUIRE(&q, ONLY(TYPE), THD.names, ANY, ANY, HEAD_DIM);
  const int64_t tokens = q.shape[0], heads = q.shape[1];
  require_like(&out, &q, THD.names);
  REQUIRE(&lse, ONLY(TYPE_FLOAT32), "[T, H]", tokens, heads);
  if (!element_count(&q)) return;
  if (!is_dense(&q) || !is_dense(&out) || !is_dense(&lse)) VALUE_ERROR("a tensor is not dense");
  const View offsets = query_offsets(r, tokens);

  PagedParameters paged = {{
      .cache = {.batch = offsets.shape[0] - 1, .left = UNBOUNDED}, .heads = heads, .queries = tokens,
      .scale = checked_scores((Scores){r->sm_scale}, HEAD_DIM, TYPE_FLOAT32).scale, .out_scale = 1,
      .right = r->causal ? 0 : UNBOUNDED}};
  Decode *p = &paged.decode;
  const View lengths = new_view(TYPE_INT32, 1, &p->cache.batch);
  const View lse_by_head = new_view(TYPE_FLOAT32, 3, (int64_t[]){1, heads, tokens});
  (r->pages ? set_cached_keys : set_new_keys)(&p->cache, r, &lengths);
  require_head_groups("k", p->cache.kv_heads, heads);
  PUT(p->cache.lengths, lengths);
  PUT(p->q, by_head(q, THD));
  PUT(p->out, by_head(out, THD));
  PUT(p->lse, lse_by_head);
  PUT(paged.q_offsets, offsets);
  if (r->tree_order || (r->causal && r->window)) run_masked(r, p, integers(&offsets), integers(&lengths));
  else run_kernel(&paged_kernel, OP_PAGED_ATTENTION, p);

  // TVM's lse is in base 2.
  for (int64_t t = 0; t < tokens; t++) {
    for (int64_t h = 0; h < heads; h++) {
      const float natural = ((float *)lse_by_head.data)[h * tokens + t];
      ((float *)lse.data)[t * heads + h] = natural == -INFINITY ? NO_KEYS : natural * M_LOG2E;
    }
  }
}

__attribute__((visibility("default")))
int tvm_attn_attend_for_tvm(void *q, void *q_indptr, void *out, void *lse, void *k, void *v,
                            void *kv_indptr, void *pages, void *page_indptr, void *page_values,
                            void *length_info, void *tree_indptr, void *tree_order, int64_t causal,
                            int64_t window, double sm_scale) {
  const Request r = {q, q_indptr, out, lse, k, v, kv_indptr, pages, page_indptr, page_values,
                     length_info, tree_indptr, tree_order, causal, window, sm_scale};
  const tvm_attn_status status = attempt(attend, &r);
  const char *parts[] = {"tvm-attn: ", message};
  const char *kind = status == TVM_ATTN_MEMORY_ERROR ? "MemoryError" : "ValueError";
  if (status) TVMFFIErrorSetRaisedFromCStrParts(kind, parts, 2);
  return status;
}
