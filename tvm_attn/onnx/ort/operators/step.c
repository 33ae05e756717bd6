// The operator "CachedAttention": its attributes, and the checks of one run. The inputs mean what
// they do in `com.microsoft.GroupQueryAttention`, but for MultiHeadAttention's PAST_LENGTH.

enum { QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE, SEQLENS_K, TOTAL_LENGTH, COS, SIN, POSITION_IDS, BIAS,
       HEAD_SINK, K_SCALE, V_SCALE, QUERY_SEQLENS, PAST_LENGTH, ROLES };
static const char *const ROLE_NAMES[ROLES] = {
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length",
    "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale",
    "query_seqlens", "past_sequence_length"};

typedef struct {
  int type, cache_type;
  int64_t heads, kv_heads, head_dim, interleaved, smooth, threads;
  int64_t places[ROLES];  // among the inputs, or ABSENT
  Band band;
  Scores scores;
  Spec spec;
  const Kernel *decode, *rotary;
} CachedNode;

typedef struct {
  const CachedNode *node;
  View in[ROLES];
  View q, k, v;  // as [B, H, L, D]. A layer that reads another one's cache has no new keys.
  int64_t batch, tokens, capacity, longest;
  int is_first;  // A first prompt ignores the past, and may be padded on the right.
  // For each sequence, these are its keys after the step and how many of its tokens are real.
  int64_t *lengths, *counts;
} Step;

static const Spec ROTARY = {OP_ROTARY, TYPE_FLOAT32, .mask = ABSENT};

static void read_cached_node(const void *info, void *made) {
  CachedNode *node = made;
  const Integers integers[] = {
      {"heads", &node->heads, 1, 1, INT16_MAX},
      {"kv_heads", &node->kv_heads, 1, 1, INT16_MAX},
      {"head_dim", &node->head_dim, 1, 1, MAX_HEAD_DIM},
      {"interleaved", &node->interleaved, 1, 0, 1},
      {"smooth", &node->smooth, 1, 0, 1},
      {"left", &node->band.left, 1, 0, UNBOUNDED},
      {"right", &node->band.right, 1, 0, UNBOUNDED},
      {"input_places", node->places, ROLES, ABSENT, ROLES - 1}};
  read_integers(info, integers, sizeof integers / sizeof *integers);
  require_head_groups("kv_heads", node->kv_heads, node->heads);
  const Scores scores = {read_real(info, "scale"), read_real(info, "softcap")};
  node->scores = checked_scores(scores, node->head_dim, TYPE_FLOAT32);
  node->type = read_type(info, "element_type", ONLY(TYPE_FLOAT32) | ONLY(TYPE_FLOAT16));
  node->cache_type = read_type(info, "cache_type", ONLY(node->type) | ONLY(TYPE_INT8));
  node->threads = read_threads(info);
  node->spec = (Spec){OP_DECODE, node->cache_type, node->head_dim, node->head_dim,
                      node->places[BIAS] == ABSENT ? ABSENT : node->type, .softcap = scores.softcap > 0};
  node->decode = embedded_kernel(&node->spec);
  if (node->places[COS] != ABSENT || node->cache_type == TYPE_INT8)
    node->rotary = embedded_kernel(&ROTARY);
}

static const View *required(const Step *step, int role) {
  if (!is_given(&step->in[role])) VALUE_ERROR("%s: got none, expected a tensor", ROLE_NAMES[role]);
  return &step->in[role];
}

// Returns some of the heads of [B, L, heads * D] as [B, H, L, D].
static View heads_of(const View *flat, int64_t first, int64_t count, int64_t width) {
  const int64_t shape[] = {flat->shape[0], flat->shape[1], flat->shape[2] / width, width};
  View view = by_head(dense_view(flat->name, flat->data, flat->type, 4, shape), BLHD);
  view.data += first * width * view.item_bytes;
  view.shape[1] = count;
  return view;
}

static void check_tokens(Step *step) {
  const CachedNode *node = step->node;
  const int64_t heads = node->heads, kv_heads = node->kv_heads, width = node->head_dim;
  const View *query = required(step, QUERY), *key = &step->in[KEY];
  const int64_t all_heads = is_given(key) ? heads : heads + 2 * kv_heads;
  REQUIRE(query, ONLY(node->type), "[B, L, heads * D]", ANY, ANY, all_heads * width);
  step->batch = query->shape[0];
  step->tokens = query->shape[1];
  step->q = heads_of(query, 0, heads, width);
  if (!is_given(key)) {
    step->k = heads_of(query, heads, kv_heads, width);
    step->v = heads_of(query, heads + kv_heads, kv_heads, width);
    return;
  }
  const int64_t new_keys = key->rank == 3 && !key->shape[1] ? 0 : step->tokens;
  REQUIRE(key, ONLY(node->type), "[B, L, Hkv * D]", step->batch, new_keys, kv_heads * width);
  require_like(required(step, VALUE), key, "[B, L, Hkv * D]");
  step->k = heads_of(key, 0, kv_heads, width);
  step->v = heads_of(&step->in[VALUE], 0, kv_heads, width);
}

static const int32_t *integers_of(const Step *step, int role, int64_t count) {
  const View *view = required(step, role);
  require_type(view, ONLY(TYPE_INT32));
  if (element_count(view) != count)
    VALUE_ERROR("%s: got %ld elements, expected %ld", view->name, element_count(view), count);
  return (const int32_t *)view->data;
}

static int64_t past_slots(const Step *step) {
  return is_given(&step->in[PAST_KEY]) ? step->in[PAST_KEY].shape[2] : 0;
}

static int64_t appended(const Step *step, int64_t b) { return step->k.shape[2] ? step->counts[b] : 0; }

static void read_lengths(Step *step) {
  const int64_t batch = step->batch, tokens = step->tokens;
  step->capacity = past_slots(step);
  if (is_given(&step->in[PAST_LENGTH])) {
    const int64_t past = *integers_of(step, PAST_LENGTH, 1);
    for (int64_t b = 0; b < batch; b++) {
      step->lengths[b] = past + tokens;
      step->counts[b] = tokens;
    }
    return;
  }
  const int32_t *last = integers_of(step, SEQLENS_K, batch), *counts = NULL;
  if (is_given(&step->in[QUERY_SEQLENS])) counts = integers_of(step, QUERY_SEQLENS, batch);
  const int64_t total = *integers_of(step, TOTAL_LENGTH, 1);
  if (total < 1) VALUE_ERROR("total_sequence_length: got %ld, expected 1 or more", total);
  if (total > step->capacity) step->capacity = total;
  step->is_first = !counts && total == tokens;
  for (int64_t b = 0; b < batch; b++) {
    const int64_t length = (int64_t)last[b] + 1;
    if (length < 1) VALUE_ERROR("seqlens_k: got %d for sequence %ld, expected 0 or more", last[b], b);
    step->lengths[b] = step->is_first && length > tokens ? tokens : length;
    step->counts[b] = counts ? counts[b] : step->is_first ? step->lengths[b] : tokens;
  }
}

static void check_cache(Step *step) {
  const CachedNode *node = step->node;
  if (is_given(&step->in[PAST_KEY]) || is_given(&step->in[PAST_VALUE])) {
    const View *past = required(step, PAST_KEY);
    REQUIRE(past, ONLY(node->cache_type), "[B, Hkv, slots, D]", step->batch, node->kv_heads, ANY,
            node->head_dim);
    require_like(required(step, PAST_VALUE), past, "[B, Hkv, slots, D]");
  }
  step->lengths = temporary(2 * step->batch * sizeof(int64_t));
  step->counts = step->lengths + step->batch;
  read_lengths(step);
  for (int64_t b = 0; b < step->batch; b++) {
    const int64_t length = step->lengths[b], count = step->counts[b];
    if (count < 0 || count > step->tokens)
      VALUE_ERROR("query_seqlens: got %ld for sequence %ld, expected 0 to %ld", count, b, step->tokens);
    const int64_t held = past_slots(step) + appended(step, b);
    const int64_t most = held < step->capacity ? held : step->capacity;
    if (length < count || length > most)
      VALUE_ERROR("sequence %ld has %ld keys, expected %ld to %ld", b, length, count, most);
    if (length > step->longest) step->longest = length;
  }
}

static void check_extras(Step *step) {
  const CachedNode *node = step->node;
  View *bias = &step->in[BIAS];
  if (is_given(bias)) {
    REQUIRE(bias, ONLY(node->type), "[B, H, L, keys]", ANY, ANY, step->tokens, ANY);
    if (width_of(bias) < step->longest)
      VALUE_ERROR("attention_bias: got %ld keys, expected %ld", width_of(bias), step->longest);
    const int64_t full[] = {step->batch, node->heads, step->tokens, width_of(bias)};
    *bias = broadcast(bias, "[B, H, L, keys]", 4, full);
  }
  if (is_given(&step->in[HEAD_SINK])) REQUIRE(&step->in[HEAD_SINK], FLOATS, "[H]", node->heads);
  for (int role = K_SCALE; node->cache_type == TYPE_INT8 && role <= V_SCALE; role++) {
    const View *scales = required(step, role);
    require_type(scales, ONLY(TYPE_FLOAT32));
    const int64_t count = element_count(scales), channels = node->kv_heads * node->head_dim;
    if (count != 1 && count != channels)
      VALUE_ERROR("%s: got %ld elements, expected 1 or %ld", scales->name, count, channels);
    for (const float *first = (const float *)scales->data, *x = first; x < first + count; x++)
      if (!(*x > 0 && isfinite(*x)))
        VALUE_ERROR("%s: got %g at element %ld, expected a finite number above 0", scales->name, *x, x - first);
  }
}

// Reads and checks the inputs. It writes nothing.
static void open_step(Step *step) {
  for (int role = 0; role < ROLES; role++) {
    const int64_t place = step->node->places[role];
    step->in[role] = place == ABSENT ? view_of(NULL, NULL) : input_at(place, ROLE_NAMES[role]);
  }
  check_tokens(step);
  check_cache(step);
  check_extras(step);
}
