// `write_cache`.

enum { SERIAL_ELEMENTS = 1 << 15 };  // Writing so many takes less time than waking another thread.

// A write computes the scales if they have an entry for each slot, which the heads may share.
static int prepare_scales(const View *scales, int64_t *is_shared) {
  const tvm_attn_option *option = is_given(scales) ? find_option(scales->name) : NULL;
  if (!option || option->kind != TVM_ATTN_TENSOR) return 0;
  View stored = tensor_named(scales->name);
  if (stored.rank == 4) {  // A 4-bit cache has these.
    require_writable(&stored);
    return 1;
  }
  const int by_page = scales->strides[0] || scales->shape[0] == 1;
  const int by_slot = scales->strides[2] || scales->shape[2] == 1;
  if (!stored.rank || !by_page || !by_slot) return 0;
  *is_shared = scales->shape[1] > 1 && !scales->strides[1];
  if (*is_shared && stored.rank > 1) stored.shape[stored.rank - 2] = 1;
  require_writable(&stored);
  return 1;
}

// Looks at the new key and value of one token, which integers take only if they are finite.
static void explain_token(const KVCache *cache, Layout layout, int64_t b, int64_t token) {
  const View both[] = {tensor_named("k"), tensor_named("v")};
  for (int n = 0; n < 2; n++) {
    const View *stored = n ? &cache->v : &cache->k;
    if (!is_integer_cache(stored)) continue;
    const View x = by_head(both[n], layout);
    const int64_t start = b * x.strides[0] + token * x.strides[2];
    for (int64_t h = 0; h < x.shape[1]; h++) {
      for (int64_t d = 0; d < x.shape[3]; d++) {
        const int64_t at = start + h * x.strides[1] + d * x.strides[3];
        if (isfinite(read_float(x.data + at * x.item_bytes, x.type))) continue;
        Text place = {""};
        APPEND(place, layout.token ? "token %ld of sequence %ld" : "token %ld", token, b);
        VALUE_ERROR("%s: got NaN or infinity in %s, expected finite values for an %s cache",
                    x.name, place.text, is_four_bits(stored) ? "int4" : "int8");
      }
    }
  }
}

static void explain_slots(const KVCache *cache, const View *slots) {
  const int64_t capacity = cache->p.pages * cache->p.page_size;
  explain_range(slots, "token", -1, capacity - 1);
  char *is_taken = memset(temporary(capacity), 0, capacity);
  for (int64_t token = 0; token < slots->shape[0]; token++) {
    const int64_t slot = index_at(slots, token, 0);
    if (slot < 0) continue;
    for (int64_t earlier = 0; is_taken[slot]; earlier++)
      if (index_at(slots, earlier, 0) == slot)
        VALUE_ERROR("slots: got %ld for both token %ld and token %ld, expected it once", slot,
                    earlier, token);
    is_taken[slot] = 1;
    explain_token(cache, THD, 0, token);
  }
}

static void explain_sequences(const KVCache *cache, const WriteParameters *p, Layout layout) {
  const View offsets = tensor_named("cu_seqlens");
  const View starts = tensor_named("starts"), counts = tensor_named("counts");
  explain_offsets(&offsets, p->tokens);
  for (int64_t b = 0; b < p->cache.batch; b++) {
    const int64_t first = is_given(&offsets) ? index_at(&offsets, b, 0) : 0;
    const int64_t length = is_given(&offsets) ? index_at(&offsets, b + 1, 0) - first : p->length;
    const int64_t count = is_given(&counts) ? index_at(&counts, b, 0) : length;
    const int64_t start = is_given(&starts) ? index_at(&starts, b, 0) : 0;
    if (count < 0 || count > length)
      VALUE_ERROR("counts: got %ld for sequence %ld, expected 0 to %ld", count, b, length);
    if (start < 0 || start > p->cache.keys - count)
      VALUE_ERROR("starts: got %ld for sequence %ld, expected 0 up to the cache's capacity, %ld, "
                  "less the %ld to write", start, b, p->cache.keys, count);
    explain_pages(&cache->page_table, &p->cache, b, start, start + count);
    for (int64_t token = first; token < first + count; token++) explain_token(cache, layout, b, token);
  }
}

__attribute__((noreturn))
static void refuse_write(const KVCache *cache, const WriteParameters *p, Layout layout) {
  if (on_gpu())
    VALUE_ERROR("got an offset, start, count, page, slot or scale outside its range, a slot that is "
                "written twice or in use, or a token that the cache cannot hold");
  const View slots = tensor_named("slots");
  if (is_given(&slots)) explain_slots(cache, &slots);
  else explain_sequences(cache, p, layout);
  const char *conflict = "page_table: a sequence would write to a slot that another one writes or "
                         "still uses; expected slots of its own";
  if (!is_given(&cache->k_scale) && !is_given(&cache->v_scale)) VALUE_ERROR("%s", conflict);
  VALUE_ERROR("k_scale, v_scale: got a scale that is not finite and above 0, or a token too large "
              "for a computed scale%s%s", is_given(&cache->page_table) ? ". Or else, " : "",
              is_given(&cache->page_table) ? conflict : "");
}

static void refuse_beside_slots(void) {
  static const char *const others[] = {"starts", "counts", "cu_seqlens", "page_table", "window_left"};
  for (size_t n = 0; n < sizeof others / sizeof *others; n++)
    if (find_option(others[n]))
      VALUE_ERROR("%s: got a value beside slots, expected none, as those say it all", others[n]);
}

static void write_cache(void) {
  const View k = tensor_named("k"), v = tensor_named("v"), offsets = tensor_named("cu_seqlens");
  Layout layout = layout_option();
  if (find_option("slots")) refuse_beside_slots();
  if (find_option("slots") || is_given(&offsets)) layout = THD;
  require_heads(&k, FLOATS, layout);
  if (is_given(&offsets)) require_offsets(&offsets);
  const View tokens = by_head(k, layout);
  const int64_t batch = is_given(&offsets) ? offsets.shape[0] - 1 : tokens.shape[0];
  const KVCache cache = given_cache(&k, batch);
  if (cache.p.kv_heads != tokens.shape[1])
    VALUE_ERROR("k_cache: got %ld heads, expected k's %ld", cache.p.kv_heads, tokens.shape[1]);
  if (is_given(&v) != is_given(&cache.v))
    TYPE_ERROR("%s: got none, expected a tensor", is_given(&v) ? "v_cache" : "v");
  WriteParameters p = {
      .cache = cache.p, .tokens = tokens.shape[0] * tokens.shape[2], .length = tokens.shape[2],
      .k_width = width_of(&k), .keys_only = !is_given(&v), .in_use = window_side("window_left")};
  if (is_given(&v)) {
    View values = k;
    p.v_width = values.shape[k.rank - 1] = columns_of(&cache.v);
    require_like(&v, &values, layout.names);
  }
  PUT(p.offsets, offsets);
  PUT(p.cache.lengths, index_vector("starts", "[B]", batch));
  PUT(p.counts, index_vector("counts", "[B]", batch));
  PUT(p.slots, index_vector("slots", "[T]", p.tokens));
  p.computes_k_scale = prepare_scales(&cache.k_scale, &p.shares_k_scale);
  p.computes_v_scale = prepare_scales(&cache.v_scale, &p.shares_v_scale);
  require_writable(&cache.k);
  require_writable(&cache.v);

  const View written_k = dense_rows(&cache.k), written_v = dense_rows(&cache.v);
  PUT(p.cache.k, written_k);
  PUT(p.cache.v, written_v);
  PUT(p.new_k, by_head(dense_rows(&k), layout));
  if (is_given(&v)) PUT(p.new_v, by_head(dense_rows(&v), layout));
  const double elements = (double)p.tokens * cache.p.kv_heads * (p.k_width + p.v_width);
  const Spec spec = {OP_WRITE_CACHE, real_of(k.type), .mask = ABSENT};
  if (!launch(&spec, &p, elements > SERIAL_ELEMENTS, 1)) refuse_write(&cache, &p, layout);
  write_back(&cache.k, &written_k);
  write_back(&cache.v, &written_v);
}
