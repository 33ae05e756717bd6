// Says why a kernel has refused its input. Kernels check the values, so these run only afterwards.
// Each returns if it finds no fault, as it does on a GPU, whose memory it cannot read.

static int can_read(const View *view) { return is_given(view) && !on_gpu(); }

static int64_t index_at(const View *view, int64_t row, int64_t column) {
  const int64_t at = row * view->strides[0] + column * view->strides[1];
  return view->type == TYPE_INT32 ? ((int32_t *)view->data)[at] : ((int64_t *)view->data)[at];
}

static void explain_offsets(const View *offsets, int64_t tokens) {
  if (!can_read(offsets)) return;
  const int64_t last = offsets->shape[0] - 1;
  for (int64_t b = 0, before = 0; b <= last; b++) {
    const int64_t offset = index_at(offsets, b, 0);
    if (offset < before || (b == 0 && offset != 0) || (b == last && offset != tokens))
      VALUE_ERROR("%s: got %ld at index %ld, but offsets have to start at 0, never fall, and end "
                  "at the %ld tokens", offsets->name, offset, b, tokens);
    before = offset;
  }
}

// `item` says what the vector has an entry for.
static void explain_range(const View *vector, const char *item, int64_t low, int64_t high) {
  for (int64_t n = 0; can_read(vector) && n < vector->shape[0]; n++) {
    const int64_t value = index_at(vector, n, 0);
    if (value < low || value > high)
      VALUE_ERROR("%s: got %ld for %s %ld, expected %ld to %ld", vector->name, value, item, n, low,
                  high);
  }
}

// Looks at the pages that hold the tokens of sequence b from `start` to `stop`.
static void explain_pages(const View *table, const Cache *cache, int64_t b, int64_t start,
                          int64_t stop) {
  if (!can_read(table) || start >= stop) return;
  for (int64_t n = start / cache->page_size; n <= (stop - 1) / cache->page_size; n++) {
    const int64_t page = index_at(table, b, n);
    if (page < 0 || page >= cache->pages)
      VALUE_ERROR("%s: got %ld at [%ld, %ld], expected a page from 0 to %ld for sequence %ld",
                  table->name, page, b, n, cache->pages - 1, b);
  }
}
