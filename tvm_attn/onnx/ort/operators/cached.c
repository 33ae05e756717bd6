// Runs the operator "CachedAttention": it rotates the new tokens, appends them, and attends.

enum { SERIAL_ELEMENTS = 1 << 15 };  // A row kernel does so many before another thread would wake.

// Returns a temporary [B, H, L, D] that has the sizes of `model`, and the tokens outermost.
static View new_heads(const View *model, int type) {
  const int64_t *sizes = model->shape;
  return by_head(new_view(type, 4, (int64_t[]){sizes[0], sizes[2], sizes[1], sizes[3]}), BLHD);
}

// `p` says how to rotate or scale the heads.
static void transform_heads(const Step *step, RotaryParameters p, const View *x, const View *out) {
  if (!element_count(x)) return;
  p.batch = x->shape[0];
  p.heads = x->shape[1];
  p.length = x->shape[2];
  p.width = x->shape[3];
  p.tokens = p.batch * p.length;
  p.rotated_heads = p.parts ? p.heads : 0;
  PUT(p.x, *x);
  PUT(p.out, *out);
  record_call(&ROTARY, NULL);
  if (!CPU.run(step->node->rotary, OP_ROTARY, &p, element_count(x) > SERIAL_ELEMENTS, 1))
    RUNTIME_ERROR("the rotary kernel has refused its input");
}

// Returns each token's place in the tables, as [B, L, 1]. Padding gets 0.
static View positions_of(const Step *step, int64_t table_rows) {
  const View *ids = &step->in[POSITION_IDS];
  if (is_given(ids) && step->is_first && element_count(ids)) require_type(ids, ONLY(TYPE_INT64));
  else if (is_given(ids)) REQUIRE(ids, ONLY(TYPE_INT64), "[B, L]", step->batch, step->tokens);
  const View positions = new_view(TYPE_INT64, 3, (int64_t[]){step->batch, step->tokens, 1});
  int64_t *next = (int64_t *)positions.data;
  for (int64_t b = 0; b < step->batch; b++) {
    for (int64_t t = 0; t < step->tokens; t++) {
      int64_t position = step->lengths[b] - step->counts[b] + t;
      // A first prompt uses only the first of the given positions.
      if (is_given(ids)) position = step->is_first ? *(uint64_t *)ids->data + t : index_at(ids, b, t);
      if (t >= step->counts[b]) position = 0;
      if (position < 0 || position >= table_rows)
        VALUE_ERROR("cos_cache: got %ld rows, but token %ld of sequence %ld has the position %ld",
                    table_rows, t, b, position);
      *next++ = position;
    }
  }
  return positions;
}

static void rotate(Step *step) {
  const View *cos = &step->in[COS];
  REQUIRE(cos, FLOATS, "[positions, pairs]", ANY, ANY);
  require_like(required(step, SIN), cos, "[positions, pairs]");
  if (2 * width_of(cos) > step->node->head_dim)
    VALUE_ERROR("cos_cache: got %ld pairs, expected at most %ld", width_of(cos), step->node->head_dim / 2);
  RotaryParameters p = {
      .max_positions = cos->shape[0], .parts = 1, .pairs = width_of(cos),
      .interleaved = step->node->interleaved};
  PUT(p.cos, *cos);
  PUT(p.sin, step->in[SIN]);
  PUT(p.positions, positions_of(step, cos->shape[0]));
  for (View *x = &step->q; x; x = x == &step->q ? &step->k : NULL) {
    const View rotated = new_heads(x, x->type);
    transform_heads(step, p, x, &rotated);
    *x = rotated;
  }
}

// The kernels know no scales for channels. But K's can go into q instead, and V's into the result.
static void apply_scales(const Step *step, const View *scales, const View *x, const View *out) {
  const CachedNode *node = step->node;
  const int64_t width = node->head_dim, group = node->heads / node->kv_heads;
  const View factors = new_view(TYPE_FLOAT32, 2, (int64_t[]){node->heads, width});
  for (int64_t h = 0; h < node->heads; h++)
    read_scales((float *)factors.data + h * width, scales, h / group, width);
  RotaryParameters p = {0};
  PUT(p.x_scale, factors);
  transform_heads(step, p, x, out);
}

static View from_sequence(View view, int64_t b) {
  if (is_given(&view)) view.data += b * view.strides[0] * view.item_bytes;
  return view;
}

// Attends for `count` sequences from b on, which have equally many real tokens.
static void decode_sequences(const Step *step, Decode p, const Append *cache, const View *out,
                             int64_t b, int64_t count) {
  p.queries = step->counts[b];
  p.cache.batch = p.cache.pages = count;
  int64_t keys = 0;
  for (int64_t n = b; n < b + count; n++) keys += step->lengths[n];
  PUT(p.cache.k, from_sequence(cache->present[0], b));
  PUT(p.cache.v, from_sequence(cache->present[1], b));
  PUT(p.cache.lengths, dense_view("lengths", step->lengths + b, TYPE_INT64, 1, &count));
  PUT(p.q, from_sequence(step->q, b));
  PUT(p.mask, from_sequence(step->in[BIAS], b));
  PUT(p.out, from_sequence(*out, b));
  const CachedNode *node = step->node;
  record_call(&node->spec, &(RecordedShape){count, p.heads, node->kv_heads, p.queries, keys / count, !p.right});
  const double rows = fmax((double)p.heads * p.queries, (double)node->kv_heads * FEWEST_DECODE_ROWS);
  lends_more_threads = SPINNING_GAIN * rows * keys * 2 * node->head_dim > SERIAL_WORK;
  if (!CPU.run(node->decode, OP_DECODE, &p, lends_more_threads, 1))
    RUNTIME_ERROR("the decode kernel has refused its input");
}

static View sinks_of(const Step *step) {
  if (is_given(&step->in[HEAD_SINK])) return open_sinks(&step->in[HEAD_SINK]);
  if (!step->node->smooth) return view_of(NULL, NULL);
  const View zeros = new_view(TYPE_FLOAT64, 1, &step->node->heads);
  memset(zeros.data, 0, step->node->heads * sizeof(double));
  return zeros;
}

// `out` has its tokens outermost. Its rows for padding become zeros.
static void attend_to_present(const Step *step, const Append *cache, const View *out) {
  static const float one = 1;
  const CachedNode *node = step->node;
  Decode p = {
      .cache = {.kv_heads = node->kv_heads, .keys = step->longest, .page_size = step->longest,
                .left = node->band.left},
      .heads = node->heads, .right = node->band.right, .scale = node->scores.scale,
      .softcap = node->scores.softcap, .out_scale = 1};
  PUT(p.sinks, sinks_of(step));
  if (node->cache_type == TYPE_INT8) {
    const View scale = dense_view("scale", (void *)&one, TYPE_FLOAT32, 4, (int64_t[]){1, 1, 1, 1});
    PUT(p.cache.k_scale, scale);
    PUT(p.cache.v_scale, scale);
  }
  const int64_t token_bytes = node->heads * node->head_dim * out->item_bytes;
  for (int64_t b = 0, first = 0; b < step->batch; b++) {
    const int64_t count = step->counts[b];
    memset(row_at(out, b, 0, 0) + count * token_bytes, 0, (step->tokens - count) * token_bytes);
    if (b + 1 < step->batch && step->counts[b + 1] == count) continue;
    if (count) decode_sequences(step, p, cache, out, first, b + 1 - first);
    first = b + 1;
  }
}

static void run_cached_node(const void *made) {
  const CachedNode *node = made;
  const Runner runner = runner_on(NULL, node->threads);
  open_runner(&runner);
  Step step = {node};
  open_step(&step);
  const int64_t shape[] = {step.batch, step.tokens, node->heads * node->head_dim};
  const View flat = output_at(0, "output", node->type, 3, shape);
  const View out = heads_of(&flat, 0, node->heads, node->head_dim);
  if (is_given(&step.in[COS])) rotate(&step);
  const Append cache = append_tokens(&step);
  if (node->cache_type != TYPE_INT8) {
    attend_to_present(&step, &cache, &out);
    return;
  }
  const View scaled = new_heads(&step.q, TYPE_FLOAT32), levels = new_heads(&out, TYPE_FLOAT32);
  apply_scales(&step, &step.in[K_SCALE], &step.q, &scaled);
  step.q = scaled;
  attend_to_present(&step, &cache, &levels);
  apply_scales(&step, &step.in[V_SCALE], &levels, &out);
}
