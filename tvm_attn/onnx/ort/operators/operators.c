// The library of custom operators for ONNX Runtime. A node's attributes say all that it computes
// (`attributes.py`), and only choose among the library's own kernels.

#include "attend.c"

#include "embedded.h"
#include "module/words.c"
#include "targets.h"
#include "module/tiers.c"

// Each part uses only those above it.
#include "host.c"
#include "kernels.c"
#include "plain.c"
#include "step.c"
#include "append.c"
#include "cached.c"
#include "join.c"

// This starts with ONNX Runtime's `OrtCustomOp`.
typedef struct {
  uint32_t version;
  void *create_unchecked, *name, *provider, *input_type, *input_count, *output_type, *output_count;
  void *compute_unchecked, *destroy, *input_kind, *output_kind, *input_memory;
  void *fewest_inputs, *inputs_are_alike, *fewest_outputs, *outputs_are_alike;
  void *create, *compute, *infer_shapes, *first_version, *last_version;
  void *of_later_versions[4];
  const char *own_name;
  void (*read)(const void *info, void *node), (*run)(const void *node);
} Operator;

typedef struct {
  const Operator *operator;
  union { PlainNode plain; CachedNode cached; } as;
} Node;

typedef struct { const void *info; Node *node; } Creation;

static void read_node(const void *data) {
  const Creation *creation = data;
  creation->node->operator->read(creation->info, &creation->node->as);
}

static Status create(const Operator *operator, const void *table, const void *info, Node **made) {
  Node node;
  memset(&node, 0, sizeof node);
  node.operator = operator;
  if (attempt(read_node, &(Creation){info, &node})) return failure_status(message);
  if (!(*made = malloc(sizeof node))) return failure_status("out of memory");
  memcpy(*made, &node, sizeof node);
  return NULL;
}

static Status compute(const Node *node, void *run) {
  context = run;
  return attempt(node->operator->run, &node->as) ? failure_status(message) : NULL;
}

static const char *name(const Operator *operator) { return operator->own_name; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t variadic(void) { return VARIADIC; }
static size_t last_version(void) { return INT32_MAX; }

// All take any number of inputs and outputs, of any types, in ordinary memory.
#define ANY_TENSORS \
  .version = API_VERSION, .name = name, .provider = zero, .input_type = zero, .input_count = one, \
  .output_type = zero, .output_count = one, .destroy = free, .input_kind = variadic, \
  .output_kind = variadic, .input_memory = zero, .fewest_inputs = one, .inputs_are_alike = zero, \
  .fewest_outputs = one, .outputs_are_alike = zero, .create = create, .compute = compute, \
  .first_version = one, .last_version = last_version

static const Operator CUSTOM[] = {
    {ANY_TENSORS, .own_name = "Attention", .read = read_plain_node, .run = run_plain_node},
    {ANY_TENSORS, .own_name = "CachedAttention", .read = read_cached_node, .run = run_cached_node},
    {ANY_TENSORS, .own_name = "Join", .read = read_join_node, .run = run_join_node}};

static Status make_domain(void **made) {
  void *domain;
  Status failed = API(CREATE_DOMAIN, const char *, void **)(DOMAIN_NAME, &domain);
  for (size_t n = 0; !failed && n < sizeof CUSTOM / sizeof *CUSTOM; n++)
    failed = API(ADD_TO_DOMAIN, void *, const void *)(domain, &CUSTOM[n]);
  if (!failed) *made = domain;
  return failed;
}

// `base` starts with the function that gives a version's table, or NULL if it is too new.
__attribute__((visibility("default")))
Status RegisterCustomOps(void *options, void *const *(*const *base)(uint32_t)) {
  static void *domain;
  api = base[0](API_VERSION) ?: base[0](1);
  if (!base[0](API_VERSION)) return failure_status("tvm-attn needs ONNX Runtime 1.17 or later");
  pthread_mutex_lock(&loading);
  Status failed = domain ? NULL : make_domain(&domain);
  pthread_mutex_unlock(&loading);
  return failed ?: API(ADD_DOMAIN, void *, void *)(options, domain);
}
