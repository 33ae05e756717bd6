// Tensors and their checks. An error names the argument, what came and what was expected.

enum { ANY = -1 };  // as a size
#define MOST_ELEMENTS (INT64_C(1) << 56)  // Offsets in bytes then overflow nothing.

// A set of dtypes has a bit for each type code.
#define ONLY(type) (1u << (type))
#define FLOATS (ONLY(TYPE_FLOAT32) | ONLY(TYPE_BFLOAT16) | ONLY(TYPE_FLOAT16) | ONLY(TYPE_FLOAT64))
#define INDICES (ONLY(TYPE_INT32) | ONLY(TYPE_INT64))

typedef struct { char text[24 * MOST_AXES]; } Text;

#define APPEND(to, ...) snprintf(to.text + strlen(to.text), sizeof to - strlen(to.text), __VA_ARGS__)

static Text sizes_text(int rank, const int64_t *sizes) {
  Text found = {"["};
  for (int n = 0; n < rank; n++) {
    if (sizes[n] == ANY) APPEND(found, "%sany", n ? ", " : "");
    else APPEND(found, "%s%ld", n ? ", " : "", sizes[n]);
  }
  APPEND(found, "]");
  return found;
}

static Text dtype_text(DLDataType dtype) {
  static const char *const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  Text found = {""};
  if (dtype.code <= kDLComplex) APPEND(found, "%s%d", kinds[dtype.code], dtype.bits);
  else if (dtype.code == kDLBool && dtype.bits == 8) APPEND(found, "bool");
  else if (dtype.code == DTYPES[TYPE_FLOAT8_E4M3FN].code) APPEND(found, "float8_e4m3fn");
  else APPEND(found, "code %d of %d bits", dtype.code, dtype.bits);
  if (dtype.lanes != 1) APPEND(found, " in %d lanes", dtype.lanes);
  return found;
}

static int is_same_dtype(DLDataType a, DLDataType b) { return !memcmp(&a, &b, sizeof a); }
static int is_given(const View *view) { return view->name != NULL; }
static int64_t width_of(const View *view) { return view->shape[view->rank - 1]; }
static int real_of(int type) { return type == TYPE_FLOAT64 ? type : TYPE_FLOAT32; }

static int64_t element_count(const View *view) {
  int64_t count = 1;
  for (int n = 0; n < view->rank; n++) count *= view->shape[n];
  return count;
}

// No index uses the stride of an axis of size 1. It becomes 0, or 1 if the axis is the last.
static void normalise_strides(View *view) {
  for (int n = 0; n < view->rank; n++)
    if (view->shape[n] == 1) view->strides[n] = n == view->rank - 1;
}

static void set_dense_strides(View *view) {
  int64_t stride = 1;
  for (int n = view->rank - 1; n >= 0; n--) {
    view->strides[n] = stride;
    stride *= view->shape[n];
  }
  normalise_strides(view);
}

static View dense_view(const char *name, void *data, int type, int rank, const int64_t *shape) {
  View view = {name, data, DTYPES[type], type, rank, DTYPES[type].bits / 8};
  for (int n = 0; n < rank; n++) view.shape[n] = shape[n];
  set_dense_strides(&view);
  return view;
}

static void require_sane_sizes(const char *name, const DLTensor *x) {
  if (x->ndim < 0 || x->ndim > MOST_AXES)
    VALUE_ERROR("%s: got %d axes, expected 0 to %d", name, x->ndim, MOST_AXES);
  if (x->ndim && !x->shape) VALUE_ERROR("%s: got a null shape, expected %d sizes", name, x->ndim);
  double count = 1, reach = 0;
  for (int n = 0; n < x->ndim; n++) {
    const int64_t size = x->shape[n];
    if (size < 0) VALUE_ERROR("%s: got the size %ld, expected 0 or more", name, size);
    if (size) count *= size;
    if (x->strides && size != 1) reach += fabs((double)x->strides[n]) * (size ? size - 1 : 1);
  }
  if (count > MOST_ELEMENTS || reach > MOST_ELEMENTS)
    VALUE_ERROR("%s: got sizes or strides beyond any memory, expected those of a tensor", name);
}

// A null tensor gives a view that is not given.
static View view_of(const char *name, const DLTensor *x) {
  if (!x) return (View){.type = ABSENT};
  require_sane_sizes(name, x);
  char *data = (char *)((uintptr_t)x->data + x->byte_offset);
  View view = {name, data, x->dtype, ABSENT, x->ndim, (x->dtype.bits + 7) / 8};
  for (int type = 0; type < TYPE_COUNT; type++)
    if (is_same_dtype(x->dtype, DTYPES[type])) view.type = type;
  for (int n = 0; n < x->ndim; n++) {
    view.shape[n] = x->shape[n];
    if (x->strides) view.strides[n] = x->strides[n];
  }
  if (x->strides) normalise_strides(&view);
  else set_dense_strides(&view);
  if (!element_count(&view)) return view;
  if (!x->data) VALUE_ERROR("%s: got a null address, expected the tensor's memory", name);
  if (view.type != ABSENT && (uintptr_t)data % view.item_bytes)
    VALUE_ERROR("%s: got a tensor at an odd address, expected aligned elements", name);
  return view;
}

static void require_type(const View *view, unsigned types) {
  if (view->type != ABSENT && types & ONLY(view->type)) return;
  Text expected = {""};
  for (int type = 0; type < TYPE_COUNT; type++) {
    const char *before = !*expected.text ? "" : types >> type == 1 ? " or " : ", ";
    if (types & ONLY(type)) APPEND(expected, "%s%s", before, dtype_text(DTYPES[type]).text);
  }
  TYPE_ERROR("%s: got dtype %s, expected %s", view->name, dtype_text(view->dtype).text,
             expected.text);
}

// `axes` names the sizes for the error.
static void require_tensor(const View *view, unsigned types, const char *axes, int rank,
                           const int64_t *sizes) {
  require_type(view, types);
  int fits = view->rank == rank;
  for (int n = 0; fits && n < rank; n++) fits = sizes[n] == ANY || sizes[n] == view->shape[n];
  if (!fits)
    VALUE_ERROR("%s: got shape %s, expected %s = %s", view->name,
                sizes_text(view->rank, view->shape).text, axes, sizes_text(rank, sizes).text);
}

#define REQUIRE(view, types, axes, ...) \
  require_tensor(view, types, axes, sizeof (int64_t[]){__VA_ARGS__} / 8, (int64_t[]){__VA_ARGS__})

static void require_like(const View *view, const View *model, const char *axes) {
  require_tensor(view, ONLY(model->type), axes, model->rank, model->shape);
}

static int head_size(const View *view) {
  const int64_t size = width_of(view);
  if (size < 1 || size > MAX_HEAD_DIM)
    VALUE_ERROR("%s: got head size %ld, expected 1 to %d", view->name, size, MAX_HEAD_DIM);
  return size;
}

static void require_head_groups(const char *name, int64_t kv_heads, int64_t heads) {
  if (kv_heads ? heads % kv_heads : heads)
    VALUE_ERROR("%s: got %ld heads, expected a divisor of q's %ld heads", name, kv_heads, heads);
}

static void require_offsets(const View *view) {
  require_type(view, INDICES);
  if (view->rank != 1 || !view->shape[0])
    VALUE_ERROR("%s: got shape %s, expected [sequences + 1]", view->name,
                sizes_text(view->rank, view->shape).text);
}

// Returns the view with the sizes in `full`, and a stride of 0 wherever it repeats.
static View broadcast(const View *view, const char *axes, int rank, const int64_t *full) {
  View result = *view;
  result.rank = rank;
  int fits = view->rank <= rank;
  for (int n = 0; n < rank; n++) {
    const int own = n - rank + view->rank;
    const int64_t size = own < 0 ? 1 : view->shape[own];
    fits &= size == 1 || size == full[n];
    result.shape[n] = full[n];
    result.strides[n] = size > 1 ? view->strides[own] : 0;
  }
  if (!fits)
    VALUE_ERROR("%s: got shape %s, which does not broadcast to %s = %s", view->name,
                sizes_text(view->rank, view->shape).text, axes, sizes_text(rank, full).text);
  return result;
}

// These say which axes hold the heads and the tokens. Packed tokens have no axis of sequences.
typedef struct { int head, token; const char *names; } Layout;
static const Layout BHLD = {1, 2, "[B, H, L, D]"}, BLHD = {2, 1, "[B, L, H, D]"};
static const Layout THD = {1, 0, "[T, H, D]"};

static int rank_of(Layout layout) { return layout.token ? 4 : 3; }

static void require_heads(const View *view, unsigned types, Layout layout) {
  require_tensor(view, types, layout.names, rank_of(layout), (int64_t[]){ANY, ANY, ANY, ANY});
  head_size(view);
}

// Returns the view as [B, H, L, D], which is how kernels index it.
static View by_head(View view, Layout layout) {
  View result = view;
  result.rank = 4;
  const int axes[] = {layout.token ? 0 : ABSENT, layout.head, layout.token, view.rank - 1};
  for (int n = 0; n < 4; n++) {
    result.shape[n] = axes[n] == ABSENT ? 1 : view.shape[axes[n]];
    result.strides[n] = axes[n] == ABSENT ? 0 : view.strides[axes[n]];
  }
  return result;
}

// Fills a kernel's tensor parameter: a pointer, a type code and as many strides as it has.
static void put(int64_t *words, size_t count, View view) {
  if (!is_given(&view)) return;
  words[0] = view.data ? (intptr_t)view.data : 1;  // An empty tensor must not pass for no tensor.
  words[1] = view.type;
  memcpy(words + 2, view.strides, (count - 2) * sizeof *words);
}

#define PUT(parameter, view) put(parameter, sizeof parameter / sizeof *parameter, view)
