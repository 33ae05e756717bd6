// The operator "Attention", which is a `Site` of `attend.c`.

typedef struct {
  Site site;
  int64_t columns[3][2];  // For q, k and v: the first of its input's columns, and their number or 0
  const Kernel *kernel;
  int64_t threads;
} PlainNode;

static int is_consistent(const Site *site) {
  int fits = 1;
  for (int n = 0; n < 4; n++) fits &= site->axes[OUT][n] < site->result_rank;
  for (int x = Q; x <= OUT; x++)
    for (int n = 0; n < 4; n++)
      for (int m = 0; m < n; m++)
        fits &= site->axes[x][n] < 0 || site->axes[x][n] != site->axes[x][m];
  return fits;
}

static void read_plain_node(const void *info, void *made) {
  PlainNode *node = made;
  Site *site = &node->site;
  const Integers integers[] = {
      {"head_dim", &site->head_dim, 1, 1, MAX_HEAD_DIM},
      {"value_dim", &site->value_dim, 1, 1, MAX_HEAD_DIM},
      {"result_rank", &site->result_rank, 1, 0, MOST_AXES},
      {"q_axes", site->axes[Q], 4, -1, MOST_AXES - 1},
      {"k_axes", site->axes[K], 4, -1, MOST_AXES - 1},
      {"v_axes", site->axes[V], 4, -1, MOST_AXES - 1},
      {"result_axes", site->axes[OUT], 4, -1, MOST_AXES - 1},
      {"mask_input", &site->places[MASK], 1, 0, MOST_INPUTS - 1},
      {"lengths_input", &site->places[LENGTHS], 1, 0, MOST_INPUTS - 1},
      {"positions_input", &site->places[POSITIONS], 1, 0, MOST_INPUTS - 1},
      {"columns", node->columns[0], 6, 0, INT32_MAX},
      {"left", &site->left, 1, 0, UNBOUNDED},
      {"right", &site->right, 1, 0, UNBOUNDED},
      {"align", &site->align, 1, TOP_LEFT, DISTANCE},
      {"zero_points", site->levels.zeros, 5, 0, UINT8_MAX}};
  read_integers(info, integers, sizeof integers / sizeof *integers);
  if (!is_consistent(site)) VALUE_ERROR("the node's attributes contradict each other");
  site->scores = (Scores){read_real(info, "scale"), read_real(info, "softcap")};
  site->levels.p_scale = read_real(info, "p_scale");
  site->levels.out_factor = read_real(info, "out_factor");
  site->type = read_type(info, "element_type", FLOATS | ONLY(TYPE_UINT8));
  site->types[MASK] =
      site->places[MASK] ? read_type(info, "mask_type", FLOATS | ONLY(TYPE_BOOL)) : ABSENT;
  site->types[LENGTHS] = site->types[POSITIONS] = TYPE_INT64;
  node->threads = read_threads(info);
  node->kernel = embedded_kernel(&(Spec){
      site->type == TYPE_UINT8 ? OP_QUANTIZED_ATTENTION : OP_ATTENTION, site->type, site->head_dim,
      site->value_dim, site->types[MASK], .softcap = site->scores.softcap > 0});
}

// Returns some columns of the last axis as two axes, of heads and of their width.
static View heads_in_columns(View view, const int64_t *columns, int64_t width) {
  const int last = view.rank - 1;
  if (last < 0 || view.rank == MOST_AXES || columns[0] + columns[1] > view.shape[last])
    VALUE_ERROR("an input has the shape %s, which lacks the columns that the attributes name",
                sizes_text(view.rank, view.shape).text);
  view.data += columns[0] * view.item_bytes;
  view.shape[last] = columns[1] / width;
  view.strides[last] = view.shape[view.rank] = width;
  view.strides[view.rank++] = 1;
  return view;
}

static void run_plain_node(const void *made) {
  const PlainNode *node = made;
  const Site *site = &node->site;
  int types[MOST_INPUTS];
  size_t count = 3;
  for (int n = 0; n < MOST_INPUTS; n++) types[n] = n < 3 ? site->type : ABSENT;
  for (int n = 0; n < EXTRAS; n++) {
    if (site->places[n] >= 3) types[site->places[n]] = site->types[n];
    count += site->places[n] > 0;
  }
  if (count != count_of(INPUT_COUNT)) VALUE_ERROR("wrong number of inputs");
  View views[MOST_INPUTS];
  Tensor inputs[MOST_INPUTS];
  for (size_t n = 0; n < count; n++) {
    views[n] = input_at(n, "an input");
    if (views[n].type != types[n]) TYPE_ERROR("input %zu is not what the attributes say", n);
    if (n <= V && node->columns[n][1])
      views[n] = heads_in_columns(views[n], node->columns[n], n == V ? site->value_dim : site->head_dim);
    inputs[n] = (Tensor){views[n].data, views[n].rank, views[n].shape, views[n].strides};
  }
  int64_t shape[MOST_AXES];
  result_shape(site, inputs, shape);
  const View out = output_at(0, "the output", site->type, site->result_rank, shape);
  const Runner runner = runner_on(node->kernel, node->threads);
  attend_at_site(&(SiteCall){site, &runner, inputs, &(Tensor){out.data, out.rank, out.shape}});
}
