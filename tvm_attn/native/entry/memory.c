// Temporary tensors, for operands that a kernel cannot use in place.

static View new_view(int type, int rank, const int64_t *shape) {
  View view = dense_view("a temporary", NULL, type, rank, shape);
  view.data = temporary(element_count(&view) * view.item_bytes);
  return view;
}

// The only `type` that it converts to is float64.
static View copied(const View *view, int type) {
  View copy = new_view(type, view->rank, view->shape);
  copy.name = view->name;
  if (element_count(view)) request.runner.backend->copy(&copy, view);
  return copy;
}

// On a GPU, rows whose size is a multiple of 16 bytes also have to be aligned to that.
static int has_dense_rows(const View *view) {
  if (view->strides[view->rank - 1] != 1) return 0;
  if (!on_gpu() || width_of(view) * view->item_bytes % ALIGNMENT) return 1;
  int is_aligned = (uintptr_t)view->data % ALIGNMENT == 0;
  for (int n = 0; n < view->rank - 1; n++)
    is_aligned &= view->strides[n] >= 0 && view->strides[n] * view->item_bytes % ALIGNMENT == 0;
  return is_aligned;
}

static int is_dense(const View *view) {
  View model = *view;
  set_dense_strides(&model);
  return !memcmp(model.strides, view->strides, view->rank * sizeof *view->strides);
}

// These give the view itself where they can. A kernel may write the result, before `write_back`.
static View dense_rows(const View *view) {
  return !is_given(view) || has_dense_rows(view) ? *view : copied(view, view->type);
}

static View dense(const View *view) {
  return !is_given(view) || is_dense(view) ? dense_rows(view) : copied(view, view->type);
}

static void write_back(const View *original, const View *written) {
  if (written->data != original->data && element_count(original))
    request.runner.backend->copy(original, written);
}

// A kernel reads the sinks as a dense float64 vector.
static View open_sinks(const View *sinks) {
  return sinks->type == TYPE_FLOAT64 && is_dense(sinks) ? *sinks : copied(sinks, TYPE_FLOAT64);
}
