// Attention without a cache: its checks, and the forward kernels.

enum { TOP_LEFT, BOTTOM_RIGHT, UNALIGNED };
enum { MOST_FLOAT_ROWS = 16 };  // With so few for a KV head, quantizing K and V does not pay.

typedef struct { double scale, softcap; } Scores;  // NaN is the default scale, and 0 is no cap.
typedef struct { int64_t left, right; } Band;

typedef struct {
  View q, k, v, out, lse, mask, sinks, q_offsets, k_offsets;
  Layout layout;
  Band band;
  Scores scores;
  int align, quantizes;
  double dropout_p;
  int64_t seed;
} Attention;

// A static 8-bit call has these too. Its `Scores.scale` includes the scales of q and k.
typedef struct { int64_t zeros[5]; double p_scale, out_factor; } Quantization;

static void require_finite(const char *name, double value, int real) {
  if (!isfinite(real == TYPE_FLOAT64 ? value : (float)value))
    VALUE_ERROR("%s: got %g, expected a number that is finite in %s", name, value,
                dtype_text(DTYPES[real]).text);
}

static Scores checked_scores(Scores scores, int head_dim, int real) {
  if (isnan(scores.scale)) scores.scale = pow(head_dim, -0.5);
  require_finite("scale", scores.scale, real);
  require_finite("softcap", scores.softcap, real);
  if (scores.softcap) require_finite("scale / softcap", scores.scale / scores.softcap, real);
  return scores;
}

static void require_real_type(const View *view) {
  if (on_gpu() && view->type == TYPE_FLOAT64)
    TYPE_ERROR("%s: got float64 on a GPU, expected it on the CPU only", view->name);
}

static int is_packed(const Attention *a) { return is_given(&a->q_offsets); }

static void require_operands(const Attention *a, unsigned types) {
  require_heads(&a->q, types, a->layout);
  require_heads(&a->k, ONLY(a->q.type), a->layout);
  require_heads(&a->v, ONLY(a->q.type), a->layout);
  require_real_type(&a->q);
  const View q = by_head(a->q, a->layout), k = by_head(a->k, a->layout);
  const View v = by_head(a->v, a->layout);
  if (width_of(&k) != width_of(&q))
    VALUE_ERROR("k: got head size %ld, expected q's %ld", width_of(&k), width_of(&q));
  require_head_groups("k", k.shape[1], q.shape[1]);
  if (v.shape[1] != k.shape[1])
    VALUE_ERROR("v: got %ld heads, expected k's %ld", v.shape[1], k.shape[1]);
  if (v.shape[2] != k.shape[2])
    VALUE_ERROR("v: got %ld tokens, expected k's %ld", v.shape[2], k.shape[2]);
  for (const View *x = &k; x; x = x == &k ? &v : NULL)
    if (x->shape[0] != 1 && x->shape[0] != q.shape[0])
      VALUE_ERROR("%s: got a batch of %ld, expected q's %ld or 1", x->name, x->shape[0], q.shape[0]);
  View result = a->q;
  result.shape[result.rank - 1] = width_of(&v);
  require_like(&a->out, &result, a->layout.names);
}

static void require_per_row(const View *view, const Attention *a, const Forward *p) {
  const unsigned real = ONLY(real_of(a->q.type));
  if (is_packed(a)) REQUIRE(view, real, "[H, T]", p->heads, p->queries);
  else REQUIRE(view, real, "[B, H, L]", p->batch, p->heads, p->queries);
}

// Checks the call, and returns those of its parameters that need no copy of a tensor.
static Forward check_attention(const Attention *a, unsigned types) {
  require_operands(a, types);
  const View q = by_head(a->q, a->layout), k = by_head(a->k, a->layout);
  const Scores scores = checked_scores(a->scores, width_of(&q), real_of(q.type));
  Forward p = {
      .batch = q.shape[0], .heads = q.shape[1], .kv_heads = k.shape[1], .queries = q.shape[2],
      .keys = k.shape[2], .left = a->band.left, .right = a->band.right,
      .bottom_right = a->align == BOTTOM_RIGHT, .scale = scores.scale, .softcap = scores.softcap};
  if (a->align == UNALIGNED && p.queries != p.keys && (p.left < UNBOUNDED || p.right < UNBOUNDED))
    VALUE_ERROR("align: got none, but causal or a window is on and there are %ld queries and %ld "
                "keys; expected 'top_left' or 'bottom_right'", p.queries, p.keys);
  if (is_packed(a)) {
    require_offsets(&a->q_offsets);
    REQUIRE(&a->k_offsets, INDICES, "[sequences + 1]", a->q_offsets.shape[0]);
    p.batch = a->q_offsets.shape[0] - 1;
    PUT(p.q_offsets, a->q_offsets);
    PUT(p.k_offsets, a->k_offsets);
  }
  if (is_given(&a->mask)) {
    require_type(&a->mask, FLOATS | ONLY(TYPE_BOOL));
    const int64_t full[] = {p.batch, p.heads, p.queries, p.keys};
    const View mask = broadcast(&a->mask, "[B, H, L, S]", 4, full);
    p.mask = mask.data;
    memcpy(p.mask_strides, mask.strides, sizeof p.mask_strides);
  }
  if (is_given(&a->sinks)) REQUIRE(&a->sinks, FLOATS, "[H]", p.heads);
  if (is_given(&a->lse)) require_per_row(&a->lse, a, &p);
  if (a->dropout_p) {
    p.seed = a->seed;
    p.drop_threshold = (int64_t)fmin(rint(a->dropout_p * 0x1p32), 0x1p32 - 1) + INT32_MIN;
    p.keep_gain = a->dropout_p < 1 ? 1 / (1 - a->dropout_p) : 0;
  }
  return p;
}

static void set_strides(int64_t *strides, const View *view, Layout layout) {
  memcpy(strides, by_head(*view, layout).strides, 3 * sizeof *strides);
}

// The GPU's copy engine cannot repeat one token.
static View readable(const View *view, Layout layout) {
  const int repeats = !view->strides[layout.token] && view->shape[layout.token] > 1;
  return on_gpu() && repeats ? copied(view, view->type) : dense_rows(view);
}

static void set_inputs(Forward *p, const Attention *a) {
  const View q = readable(&a->q, a->layout), k = readable(&a->k, a->layout), v = readable(&a->v, a->layout);
  p->q = q.data;
  p->k = k.data;
  p->v = v.data;
  set_strides(p->q_strides, &q, a->layout);
  set_strides(p->k_strides, &k, a->layout);
  set_strides(p->v_strides, &v, a->layout);
  if (is_given(&a->sinks)) p->sinks = open_sinks(&a->sinks).data;
}

// `out` has dense rows, and `lse` is dense.
static void set_results(Forward *p, const Attention *a, const View *out, const View *lse) {
  p->out = out->data;
  set_strides(p->out_strides, out, a->layout);
  p->lse = lse->data;
  p->lse_strides[0] = is_packed(a) ? 0 : p->heads * p->queries;
  p->lse_strides[1] = p->queries;
}

static Spec spec_of(int op, const Attention *a) {
  const int mask = is_given(&a->mask) ? a->mask.type : ABSENT;
  return (Spec){op, a->q.type, width_of(&a->q), width_of(&a->v), mask,
                .softcap = a->scores.softcap > 0, .dropout = a->dropout_p > 0};
}

// `p` may be the start of a longer struct of parameters.
static int launch_attention(int op, const Attention *a, const Forward *p, int may_refuse) {
  const Spec spec = spec_of(op, a);
  const double rows = fmax((double)p->heads * p->queries, (double)p->kv_heads * FEWEST_ROWS);
  const double work = rows * p->batch * p->keys * (spec.head_dim + spec.value_dim);
  return launch(&spec, p, work > SERIAL_WORK, may_refuse);
}

static int forward_op(const Attention *a, const Forward *p) {
  if (is_packed(a)) return OP_VARLEN_ATTENTION;
  if (a->quantizes && a->q.type == TYPE_FLOAT64)
    TYPE_ERROR("quantize: got 'int8', expected none with float64");
  const int has_many_rows = p->queries * p->heads > MOST_FLOAT_ROWS * p->kv_heads;
  return a->quantizes && has_many_rows ? OP_DYNAMIC_ATTENTION : OP_ATTENTION;
}

static void explain_packing(const Attention *a, const Forward *p) {
  explain_offsets(&a->q_offsets, p->queries);
  explain_offsets(&a->k_offsets, p->keys);
}

static void run_forward(const Attention *a, Forward p) {
  const int op = forward_op(a, &p);
  if (!element_count(&a->out)) {
    explain_packing(a, &p);
    return;
  }
  set_inputs(&p, a);
  const View out = dense_rows(&a->out), lse = dense(&a->lse);
  set_results(&p, a, &out, &lse);
  if (!launch_attention(op, a, &p, is_packed(a))) {
    explain_packing(a, &p);
    VALUE_ERROR("offsets have to start at 0, never fall, and end at the number of tokens");
  }
  write_back(&a->out, &out);
  write_back(&a->lse, &lse);
}

static void run_quantized(const Attention *a, Forward forward, const Quantization *levels) {
  const double largest = forward.scale * UINT8_MAX * UINT8_MAX * width_of(&a->q);
  require_finite("the largest score that the scales allow", largest, TYPE_FLOAT32);
  if (!element_count(&a->out)) return;
  QuantizedParameters p = {
      .forward = forward, .q_zero = levels->zeros[0], .k_zero = levels->zeros[1],
      .v_zero = levels->zeros[2], .p_zero = levels->zeros[3], .out_zero = levels->zeros[4],
      .p_scale = levels->p_scale, .out_factor = levels->out_factor};
  set_inputs(&p.forward, a);
  // Only the result shows that a float mask is bad, and by then it has been written.
  const int may_refuse = is_given(&a->mask) && a->mask.type != TYPE_BOOL;
  const int needs_copy = may_refuse && request.runner.keeps_outputs;
  const View out = needs_copy ? copied(&a->out, TYPE_UINT8) : dense_rows(&a->out);
  set_results(&p.forward, a, &out, &a->lse);
  if (!launch_attention(OP_QUANTIZED_ATTENTION, a, &p.forward, may_refuse))
    VALUE_ERROR("mask: got NaN or a score of +inf, expected neither: uint8 has no NaN");
  write_back(&a->out, &out);
}
