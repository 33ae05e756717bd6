// The checks of a KV cache, and the functions that attend to one.

typedef struct {
  View k, v, k_scale, v_scale, page_table;  // The scales are broadcast to the first three axes.
  Cache p;
} KVCache;

static int is_four_bits(const View *cache) { return is_given(cache) && cache->type == TYPE_UINT8; }
static int64_t columns_of(const View *cache) { return width_of(cache) << is_four_bits(cache); }

static int is_integer_cache(const View *cache) {
  return is_four_bits(cache) || (is_given(cache) && cache->type == TYPE_INT8);
}

static void require_columns(const View *cache) {
  head_size(cache);
  if (is_four_bits(cache) && (columns_of(cache) % INT4_MULTIPLE || columns_of(cache) > MAX_HEAD_DIM))
    VALUE_ERROR("%s: got uint8, which holds 4 bits, and so head size %ld; expected a multiple of %d "
                "up to %d", cache->name, columns_of(cache), INT4_MULTIPLE, MAX_HEAD_DIM);
}

// A kernel takes these by their first three axes.
static View group_scales(const char *name, const View *cache) {
  View scales = tensor_named(name);
  REQUIRE(&scales, FLOATS, "[B or pages, Hkv, slots, groups]", cache->shape[0], cache->shape[1],
          cache->shape[2], INT4_GROUPS);
  if (scales.strides[3] != 1 && element_count(&scales))
    VALUE_ERROR("%s: got a last stride of %ld, expected 1", name, scales.strides[3]);
  return scales;
}

static View cache_scales(const char *name, const View *cache) {
  const tvm_attn_option *option = find_option(name);
  if (!is_given(cache)) return view_of(name, NULL);
  if (!option && is_integer_cache(cache))
    VALUE_ERROR("%s: got none, expected a scale with an %s cache", name,
                is_four_bits(cache) ? "int4" : "int8");
  if (!option) return view_of(name, NULL);
  if (ONLY(cache->type) & FLOATS)
    VALUE_ERROR("%s: got a scale, expected none without a quantized cache", name);
  if (is_four_bits(cache) && option->kind != TVM_ATTN_TENSOR)
    TYPE_ERROR("%s: got a number, expected a tensor with an int4 cache", name);
  if (is_four_bits(cache)) return group_scales(name, cache);
  View scales;
  if (option->kind == TVM_ATTN_TENSOR) {
    scales = tensor_named(name);
    require_type(&scales, FLOATS);
  } else {
    union { int64_t word; float scale; } value = {0};
    value.scale = scale_option(name);
    scales = dense_view(name, temporary(sizeof value), TYPE_FLOAT32, 0, NULL);
    request.runner.backend->upload(scales.data, value.word);
  }
  return broadcast(&scales, "the cache's first three axes", 3, cache->shape);
}

// Checks the cache against the queries or the new keys. `p` gets all but the addresses of K and V.
static KVCache given_cache(const View *tokens, int64_t batch) {
  static const char axes[] = "[B or pages, Hkv, slots, D]";
  KVCache cache = {.k = tensor_named("k_cache"), .v = tensor_named("v_cache")};
  const unsigned quantized = ONLY(TYPE_INT8) | ONLY(TYPE_UINT8) | ONLY(TYPE_FLOAT8_E4M3FN);
  const unsigned narrow = (FLOATS | quantized) & ~ONLY(TYPE_FLOAT64);
  const unsigned types = tokens->type == TYPE_FLOAT64 ? ONLY(TYPE_FLOAT64) : narrow;
  require_real_type(tokens);
  REQUIRE(&cache.k, types, axes, ANY, ANY, ANY, is_four_bits(&cache.k) ? ANY : width_of(tokens));
  require_columns(&cache.k);
  if (columns_of(&cache.k) != width_of(tokens))
    VALUE_ERROR("k_cache: got head size %ld, as uint8 holds 4 bits, expected %ld",
                columns_of(&cache.k), width_of(tokens));
  const int64_t pages = cache.k.shape[0], kv_heads = cache.k.shape[1], page_size = cache.k.shape[2];
  if (is_given(&cache.v)) {
    REQUIRE(&cache.v, types, axes, pages, kv_heads, page_size, ANY);
    require_columns(&cache.v);
    const int is_slice = cache.v.data == cache.k.data && width_of(&cache.v) != width_of(&cache.k);
    if (is_four_bits(&cache.k) && is_slice && element_count(&cache.k))
      VALUE_ERROR("v_cache: got a slice of a 4-bit k_cache, whose rotation mixes its columns; "
                  "expected a cache of its own");
  }
  cache.p = (Cache){
      .batch = batch, .kv_heads = kv_heads, .keys = page_size, .pages = pages, .page_size = page_size};
  cache.page_table = tensor_named("page_table");
  if (is_given(&cache.page_table)) {
    REQUIRE(&cache.page_table, INDICES, "[B, max_pages]", batch, ANY);
    if ((double)page_size * cache.page_table.shape[1] > MOST_ELEMENTS)
      VALUE_ERROR("page_table: got room for more keys than any memory holds");
    cache.p.keys *= cache.page_table.shape[1];
  } else if (pages < batch && !find_option("slots")) {
    VALUE_ERROR("k_cache: got a batch of %ld, expected at least %ld, or a page_table", pages, batch);
  }
  cache.k_scale = cache_scales("k_scale", &cache.k);
  cache.v_scale = cache_scales("v_scale", &cache.v);
  PUT(cache.p.page_table, cache.page_table);
  PUT(cache.p.k_scale, cache.k_scale);
  PUT(cache.p.v_scale, cache.v_scale);
  return cache;
}

static View index_vector(const char *name, const char *axis, int64_t size) {
  const View vector = tensor_named(name);
  if (is_given(&vector)) REQUIRE(&vector, INDICES, axis, size);
  return vector;
}

static void limit_keys(Cache *p, int64_t keys) {
  if (keys < p->keys) p->keys = keys;
}

// Sets the mask, the tree or the beams, and returns the mask's type code.
static int set_visibility(PagedParameters *paged) {
  Decode *p = &paged->decode;
  const View mask = tensor_named("mask"), beams = tensor_named("beam_table");
  const View tree = tensor_named("tree_mask");
  const Band band = band_option(flag_option("causal", 1) && !is_given(&tree));
  p->cache.left = band.left;
  p->right = band.right;
  if (is_given(&beams)) {
    REQUIRE(&beams, INDICES, "[B, tokens]", p->cache.batch, ANY);
    PUT(p->cache.beam_table, beams);
    limit_keys(&p->cache, beams.shape[1]);
  }
  if (is_given(&tree)) {
    REQUIRE(&tree, ONLY(TYPE_BOOL), "[T, N]", p->queries, ANY);
    PUT(p->mask, broadcast(&tree, "[T, N]", 4, (int64_t[]){1, 1, p->queries, tree.shape[1]}));
    paged->tree_width = tree.shape[1];
    return tree.type;
  }
  if (is_given(&mask)) {
    require_type(&mask, FLOATS | ONLY(TYPE_BOOL));
    const int64_t keys = mask.rank ? width_of(&mask) : 1;
    const int64_t full[] = {p->cache.batch, p->heads, p->queries, keys};
    PUT(p->mask, broadcast(&mask, "[B, H, L, S]", 4, full));
    if (keys != 1) limit_keys(&p->cache, keys);
  }
  return mask.type;
}

__attribute__((noreturn))
static void refuse_read(const KVCache *cache, const Decode *p, const View *offsets) {
  const View lengths = tensor_named("lengths");
  explain_offsets(offsets, p->queries);
  explain_range(&lengths, "sequence", 0, p->cache.keys);
  for (int64_t b = 0; can_read(&lengths) && b < p->cache.batch; b++) {
    const int64_t length = index_at(&lengths, b, 0);
    int64_t queries = p->queries;
    if (is_given(offsets)) queries = index_at(offsets, b + 1, 0) - index_at(offsets, b, 0);
    if (p->holds_queries && length < queries)
      VALUE_ERROR("lengths: got %ld for sequence %ld, expected at least its %ld queries", length, b,
                  queries);
    const int64_t first = length - queries - p->cache.left;
    if (queries && !*p->cache.beam_table)
      explain_pages(&cache->page_table, &p->cache, b, first > 0 ? first : 0, length);
  }
  VALUE_ERROR("got an offset, length, page, beam or scale outside its range, or a bad tree_mask");
}

// This is `paged_attention` if the queries have offsets, and otherwise `decode`.
static void attend_to_cache(void) {
  const View q = tensor_named("q"), out = tensor_named("out"), lse = tensor_named("lse");
  const View offsets = tensor_named("cu_seqlens_q"), sinks = tensor_named("sinks");
  const int is_paged = is_given(&offsets);
  const Layout layout = is_paged ? THD : BHLD;
  require_heads(&q, FLOATS, layout);
  if (is_paged) require_offsets(&offsets);
  const int64_t batch = is_paged ? offsets.shape[0] - 1 : q.shape[0];
  const int64_t heads = q.shape[layout.head], queries = q.shape[layout.token];
  const KVCache cache = given_cache(&q, batch);
  require_head_groups("k_cache", cache.p.kv_heads, heads);
  const int real = real_of(q.type);
  const Scores scores = checked_scores(scores_option(), width_of(&q), real);
  const int64_t split = integer_option("partition_size", 0, 1, INT64_MAX);
  PagedParameters paged = {{
      .cache = cache.p, .heads = heads, .queries = queries, .scale = scores.scale,
      .softcap = scores.softcap, .out_scale = 1,
      .partition_size = split < UNBOUNDED ? split : UNBOUNDED,
      .holds_queries = is_paged && (flag_option("causal", 1) || find_option("tree_mask"))}};
  Decode *p = &paged.decode;
  PUT(paged.q_offsets, offsets);
  PUT(p->cache.lengths, index_vector("lengths", "[B]", batch));
  const int mask = set_visibility(&paged);
  if (is_given(&sinks)) REQUIRE(&sinks, FLOATS, "[H]", heads);
  View result = q;
  result.shape[q.rank - 1] = columns_of(&cache.v);
  require_like(&out, &result, layout.names);
  if (is_given(&lse) && is_paged) REQUIRE(&lse, ONLY(real), "[H, T]", heads, queries);
  if (is_given(&lse) && !is_paged) REQUIRE(&lse, ONLY(real), "[B, H, L]", batch, heads, queries);
  require_writable(&out);
  require_writable(&lse);
  if (!batch || !element_count(&out)) {
    explain_offsets(&offsets, queries);
    if (element_count(&out)) VALUE_ERROR("cu_seqlens_q: got no sequence for %ld tokens", queries);
    return;
  }

  const View written = dense_rows(&out), written_lse = dense(&lse);
  PUT(p->cache.k, dense_rows(&cache.k));
  PUT(p->cache.v, dense_rows(&cache.v));
  PUT(p->q, by_head(dense_rows(&q), layout));
  PUT(p->out, by_head(written, layout));
  if (is_given(&sinks)) PUT(p->sinks, open_sinks(&sinks));
  if (is_given(&lse)) {
    const int64_t rows[] = {is_paged ? 1 : batch, heads, queries};
    PUT(p->lse, dense_view("lse", written_lse.data, real, 3, rows));
  }
  const int is_narrow = cache.k.type == TYPE_BFLOAT16 || cache.k.type == TYPE_FLOAT16;
  const int is_uniform = cache.v.type == cache.k.type;
  const Spec spec = {
      is_paged ? OP_PAGED_ATTENTION : OP_DECODE, cache.k.type, width_of(&q), columns_of(&cache.v),
      mask, .softcap = scores.softcap > 0, .mixed = is_uniform && is_narrow && q.type != cache.k.type,
      .value_type = is_uniform ? 0 : cache.v.type + 1};
  const double rows = fmax((double)heads * queries, (double)cache.p.kv_heads * FEWEST_DECODE_ROWS);
  const double work = rows * batch * p->cache.keys * (spec.head_dim + spec.value_dim);
  if (!launch(&spec, &paged, work > SERIAL_WORK, 1)) refuse_read(&cache, p, &offsets);
  write_back(&out, &written);
  write_back(&lse, &written_lse);
}
