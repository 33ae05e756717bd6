// Turns one attention in a graph into a call of the entry. The Relax VM, a compiled model and ONNX
// Runtime all come through here.

#include "entry/entry.c"
#include "record.c"

enum { Q, K, V, OUT };
enum { SEQUENCE, HEAD, TOKEN, WIDTH };
enum { MASK, LENGTHS, POSITIONS, SINKS, Q_OFFSETS, K_OFFSETS, EXTRAS };
enum { DISTANCE = BOTTOM_RIGHT + 1 };  // as a site's `align`
enum { MOST_INPUTS = 3 + EXTRAS };

typedef struct { char *data; int64_t rank; const int64_t *shape, *strides; } Tensor;  // NULL is dense

typedef struct {  // `Site.words`
  int64_t type, head_dim, value_dim, result_rank;
  int64_t axes[4][4];      // -1 stands for a size of 1
  int64_t places[EXTRAS];  // among the inputs; 0 if absent
  int64_t types[EXTRAS];
  int64_t left, right, align;
  Quantization levels;
  Scores scores;
} Site;

typedef struct { const Site *site; const Runner *runner; const Tensor *inputs, *result; } SiteCall;

static int64_t size_along(const Tensor *tensor, int64_t axis) {
  return axis >= 0 && axis < tensor->rank ? tensor->shape[axis] : 1;
}

static void result_shape(const Site *site, const Tensor *inputs, int64_t *shape) {
  for (int n = 0; n < site->result_rank; n++) shape[n] = 1;
  for (int n = 0; n < 4; n++) {
    const int64_t size = n == WIDTH ? site->value_dim : size_along(&inputs[Q], site->axes[Q][n]);
    if (site->axes[OUT][n] >= 0) shape[site->axes[OUT][n]] = size;
  }
}

static View whole(const char *name, const Tensor *tensor, int type) {
  if (tensor->rank > MOST_AXES)
    VALUE_ERROR("%s: got %ld axes, expected at most %d", name, tensor->rank, MOST_AXES);
  View view = dense_view(name, tensor->data, type, tensor->rank, tensor->shape);
  if (tensor->strides) memcpy(view.strides, tensor->strides, view.rank * sizeof *view.strides);
  return view;
}

// Returns q, k, v or the result as [B, H, L, D], or as [T, H, D] if the site is packed.
static View operand(const SiteCall *call, int which, const char *name) {
  static const int strided[] = {SEQUENCE, HEAD, TOKEN, WIDTH}, packed[] = {TOKEN, HEAD, WIDTH};
  const Site *site = call->site;
  const Tensor *tensor = which == OUT ? call->result : &call->inputs[which];
  const View stored = whole(name, tensor, site->type);
  View view = stored;
  view.rank = site->places[Q_OFFSETS] ? 3 : 4;
  for (int n = 0; n < view.rank; n++) {
    const int64_t axis = site->axes[which][(view.rank == 3 ? packed : strided)[n]];
    view.shape[n] = size_along(tensor, axis);
    if (view.shape[n] != 1) view.strides[n] = stored.strides[axis];
  }
  normalise_strides(&view);
  const int64_t width = which == Q || which == K ? site->head_dim : site->value_dim;
  if (element_count(&view) != element_count(&stored) || width_of(&view) != width)
    VALUE_ERROR("%s: got shape %s, expected one of %s with head size %ld", name,
                sizes_text(stored.rank, stored.shape).text, view.rank == 3 ? THD.names : BHLD.names,
                width);
  return view;
}

static View extra(const SiteCall *call, int which, const char *name) {
  const int64_t place = call->site->places[which];
  return place ? whole(name, &call->inputs[place], call->site->types[which]) : view_of(name, NULL);
}

// A kernel aligns the queries with the first key or with the last. Any other position of the first
// query is expressed by moving the window.
static void set_first_position(Forward *p, const Site *site, int64_t position) {
  p->left = site->left - position;
  p->right = site->right + position;
}

static void record_site(const Site *site, const Attention *a, const Forward *p) {
  const int op = site->type == TYPE_UINT8 ? OP_QUANTIZED_ATTENTION : forward_op(a, p);
  const Spec spec = spec_of(op, a);
  const int64_t parts = is_packed(a) && p->batch ? p->batch : 1;  // which have their mean length
  record_call(&spec, &(RecordedShape){p->batch, p->heads, p->kv_heads, (p->queries + parts - 1) / parts,
                                      (p->keys + parts - 1) / parts, site->right == 0});
}

static void run_site(const Site *site, const Attention *a, const Forward *p) {
  if (element_count(&a->out)) record_site(site, a, p);
  if (site->type == TYPE_UINT8) run_quantized(a, *p, &site->levels);
  else run_forward(a, *p);
}

// Keys past a length are never read, so each sequence gets a call of its own.
static void run_each(const Site *site, const Attention *all, const Forward *checked,
                     const View *lengths, const View *firsts) {
  const int64_t batch = checked->batch, *length = (int64_t *)lengths->data;
  const int64_t *first = (int64_t *)firsts->data;
  const int is_shared = is_given(firsts) && element_count(firsts) == 1;
  if ((is_given(lengths) && element_count(lengths) != batch) ||
      (is_given(firsts) && !is_shared && element_count(firsts) != batch))
    VALUE_ERROR("expected a length for each of %ld sequences", batch);
  for (int64_t b = 0; length && b < batch; b++)
    if (length[b] < 0 || length[b] > checked->keys)
      VALUE_ERROR("sequence %ld has %ld keys, expected 0 to %ld", b, length[b], checked->keys);
  const int64_t sequences = is_shared && !length ? batch : 1;
  for (int64_t b = 0; b < batch; b += sequences) {
    Attention a = *all;
    Forward p = *checked;
    p.batch = sequences;
    View *const operands[] = {&a.q, &a.k, &a.v, &a.out};
    for (int n = Q; n <= OUT; n++)
      operands[n]->data += b * operands[n]->strides[0] * operands[n]->item_bytes;
    if (p.mask) p.mask += b * p.mask_strides[0] * a.mask.item_bytes;
    if (length) p.keys = length[b];
    if (first) set_first_position(&p, site, first[is_shared ? 0 : b]);
    run_site(site, &a, &p);
  }
}

static void attend_at_site(const void *arguments) {
  const SiteCall *call = arguments;
  const Site *site = call->site;
  open_runner(call->runner);
  Attention a = {
      .q = operand(call, Q, "q"), .k = operand(call, K, "k"), .v = operand(call, V, "v"),
      .out = operand(call, OUT, "the result"), .mask = extra(call, MASK, "mask"),
      .sinks = extra(call, SINKS, "sinks"), .q_offsets = extra(call, Q_OFFSETS, "q's offsets"),
      .k_offsets = extra(call, K_OFFSETS, "k's offsets"),
      .layout = site->places[Q_OFFSETS] ? THD : BHLD, .band = {site->left, site->right},
      .scores = site->scores, .align = site->align == BOTTOM_RIGHT ? BOTTOM_RIGHT : TOP_LEFT};
  if (is_given(&a.sinks))  // A graph may hold them in any shape.
    a.sinks = dense_view("sinks", a.sinks.data, a.sinks.type, 1, (int64_t[]){element_count(&a.sinks)});
  Forward p = check_attention(&a, ONLY(site->type));
  if (site->align == DISTANCE) set_first_position(&p, site, labs(p.keys - p.queries));
  const View lengths = extra(call, LENGTHS, "lengths"), firsts = extra(call, POSITIONS, "positions");
  if (!is_given(&lengths) && !is_given(&firsts)) run_site(site, &a, &p);
  else if (element_count(&a.out)) run_each(site, &a, &p, &lengths, &firsts);
}

// Returns NULL, or what went wrong.
static const char *attend(const Site *site, const Runner *runner, const Tensor *inputs,
                          const Tensor *result) {
  return attempt(attend_at_site, &(SiteCall){site, runner, inputs, result}) ? message : NULL;
}
