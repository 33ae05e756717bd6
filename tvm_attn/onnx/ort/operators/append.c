// Makes the present cache from the past one and the new tokens. If the two are one buffer, only the
// new tokens' slots are touched.

enum { SERIAL_BYTES = 1 << 17 };  // Copying so many takes less time than waking another thread.

typedef struct { const Step *step; View present[2]; } Append;

static char *row_at(const View *view, int64_t b, int64_t h, int64_t token) {
  const int64_t *strides = view->strides;
  return view->data + (b * strides[0] + h * strides[1] + token * strides[2]) * view->item_bytes;
}

// Gives the scales of one head's channels. An int8 cache may have just one for all.
static void read_scales(float *to, const View *scales, int64_t h, int64_t width) {
  const float *from = (const float *)scales->data;
  if (element_count(scales) > 1) memcpy(to, from + h * width, width * sizeof *to);
  else for (int64_t d = 0; d < width; d++) to[d] = *from;
}

// ONNX Runtime's levels differ from `write_cache`'s: they reach -128, and NaN becomes 127.
static void quantize_rows(int8_t *to, const View *new, const View *scales, int64_t b, int64_t h,
                          int64_t count) {
  const int64_t width = width_of(new);
  const float rounder = 0x1.8p23f;  // A sum with it has no bits for a fraction.
  float divisors[width], row[width];
  read_scales(divisors, scales, h, width);
  for (int64_t token = 0; token < count; token++, to += width) {
    const char *from = row_at(new, b, h, token);
    if (new->type == TYPE_FLOAT32) memcpy(row, from, sizeof row);
    else for (int64_t d = 0; d < width; d++) row[d] = read_float(from + d * new->item_bytes, new->type);
    for (int64_t d = 0; d < width; d++) {
      float level = row[d] / divisors[d];
      level = level < INT8_MAX ? level : INT8_MAX;
      level = level > INT8_MIN ? level : INT8_MIN;
      to[d] = (int)(level + rounder - rounder);
    }
  }
}

// A task takes the keys or the values of one head of one sequence.
static void append_head(void *data, size_t task) {
  const Append *append = data;
  const Step *step = append->step;
  const int side = task % 2;
  const int64_t h = task / 2 % step->node->kv_heads, b = task / 2 / step->node->kv_heads;
  const View *present = &append->present[side], *past = &step->in[PAST_KEY + side];
  const View *new = side ? &step->v : &step->k;
  const int64_t length = step->lengths[b], count = appended(step, b), start = length - count;
  const int64_t row_bytes = width_of(present) * present->item_bytes;
  char *rows = row_at(present, b, h, 0);
  if (present->data != past->data) {
    const int64_t old = past_slots(step);
    if (old) memcpy(rows, row_at(past, b, h, 0), old * row_bytes);
    memset(rows + old * row_bytes, 0, (step->capacity - old) * row_bytes);
  }
  if (present->type == TYPE_INT8)
    quantize_rows((int8_t *)rows + start * row_bytes, new, &step->in[K_SCALE + side], b, h, count);
  else
    for (int64_t token = 0; token < count; token++)
      memcpy(rows + (start + token) * row_bytes, row_at(new, b, h, token), row_bytes);
}

static View present_cache(const Step *step, int side) {
  const CachedNode *node = step->node;
  const View *past = &step->in[PAST_KEY + side];
  const int64_t shape[] = {step->batch, node->kv_heads, step->capacity, node->head_dim};
  if (count_of(OUTPUT_COUNT) == 1)
    return step->k.shape[2] || !is_given(past) ? new_view(node->cache_type, 4, shape) : *past;
  const View present = output_at(1 + side, side ? "present_value" : "present_key", node->cache_type, 4, shape);
  for (const View *x = &step->in[PAST_KEY]; x <= &step->in[PAST_VALUE]; x++) {
    const int is_shared = x == past && x->data == present.data && x->shape[2] == step->capacity;
    if (is_given(x) && !is_shared && overlap(x, &present))
      VALUE_ERROR("%s: got memory that overlaps %s, expected all of it or none", present.name, x->name);
  }
  return present;
}

static Append append_tokens(Step *step) {
  Append append = {step, {present_cache(step, 0), present_cache(step, 1)}};
  if (overlap(&append.present[0], &append.present[1]))
    VALUE_ERROR("present_value: got memory that overlaps present_key, expected its own");
  // An empty past may have any address, and is never the present.
  if (!past_slots(step)) step->in[PAST_KEY].data = step->in[PAST_VALUE].data = NULL;
  const int is_in_place = append.present[0].data == step->in[PAST_KEY].data;
  const View *written = is_in_place ? &step->k : &append.present[0];
  run_tasks(append_head, &append, 2 * step->batch * step->node->kv_heads,
            2 * element_count(written) * written->item_bytes > SERIAL_BYTES);
  return append;
}
