// The functions that have no cache.

enum { LARGEST_EXACT_LSE = 64 };  // Rounding one this large moves a probability by 4e-6.

static Attention given_attention(void) {
  Attention a = {
      .q = tensor_named("q"), .k = tensor_named("k"), .v = tensor_named("v"),
      .out = tensor_named("out"), .lse = tensor_named("lse"), .mask = tensor_named("mask"),
      .sinks = tensor_named("sinks"), .q_offsets = tensor_named("cu_seqlens_q"),
      .k_offsets = tensor_named("cu_seqlens_k"), .band = band_option(flag_option("causal", 0)),
      .scores = scores_option(), .dropout_p = real_option("dropout_p", 0),
      .quantizes = choice_option("quantize", ABSENT, "int8", NULL) != ABSENT,
      .seed = integer_option("seed", 0, INT64_MIN, INT64_MAX)};
  a.layout = is_packed(&a) ? THD : layout_option();
  const int otherwise = is_packed(&a) ? BOTTOM_RIGHT : UNALIGNED;
  a.align = choice_option("align", otherwise, "top_left", "bottom_right");
  if (a.dropout_p < 0 || a.dropout_p > 1)
    VALUE_ERROR("dropout_p: got %g, expected a probability from 0 to 1", a.dropout_p);
  if (a.dropout_p && !find_option("seed"))
    VALUE_ERROR("seed: got none with dropout, expected an integer");
  return a;
}

static void attention(void) {
  const Attention a = given_attention();
  const Forward p = check_attention(&a, FLOATS);
  require_writable(&a.out);
  require_writable(&a.lse);
  run_forward(&a, p);
}

static void quantized_attention(void) {
  enum { Q, K, V, P, OUT, TENSORS };
  static const char *const names[TENSORS][2] = {
      {"q_scale", "q_zero_point"}, {"k_scale", "k_zero_point"}, {"v_scale", "v_zero_point"},
      {"p_scale", "p_zero_point"}, {"out_scale", "out_zero_point"}};
  const Attention a = given_attention();
  Forward p = check_attention(&a, ONLY(TYPE_UINT8));
  require_writable(&a.out);
  Quantization levels;
  double scales[TENSORS];
  for (int n = 0; n < TENSORS; n++) {
    scales[n] = scale_option(names[n][0]);
    levels.zeros[n] = integer_option(names[n][1], ABSENT, 0, UINT8_MAX);
    if (levels.zeros[n] == ABSENT) TYPE_ERROR("%s: got none, expected 0 to 255", names[n][1]);
  }
  p.scale *= scales[Q] * scales[K];
  levels.p_scale = scales[P];
  levels.out_factor = scales[P] * scales[V] / scales[OUT];
  run_quantized(&a, p, &levels);
}

static int has_lost_sum(const View *lse, int64_t row) {
  const double value = read_float(lse->data + row * lse->item_bytes, lse->type);
  return isfinite(value) && fabs(value) > LARGEST_EXACT_LSE;
}

// Runs the forward kernel again if an lse is too large to hold its row's sum, and gives `p` the sums
// and maxima apart. A call on a GPU cannot look at the lse without waiting, and so always does that.
static void recover_sums(Forward *p, const Attention *a, const View *lse) {
  const int64_t rows = element_count(lse), size = lse->item_bytes;
  int is_needed = on_gpu();
  for (int64_t row = 0; !is_needed && row < rows; row++) is_needed = has_lost_sum(lse, row);
  if (!is_needed) return;
  const View out = new_view(a->out.type, a->out.rank, a->out.shape);
  const View log_sum = new_view(lse->type, lse->rank, lse->shape);
  const View row_max = new_view(lse->type, lse->rank, lse->shape);
  p->lse = log_sum.data;
  p->peak = row_max.data;
  Forward again = *p;
  set_results(&again, a, &out, &log_sum);
  launch_attention(OP_ATTENTION, a, &again, 0);
  // The other rows keep their lse, so that their bits do not depend on the batch.
  for (int64_t row = 0; !on_gpu() && row < rows; row++) {
    if (has_lost_sum(lse, row)) continue;
    memcpy(log_sum.data + row * size, lse->data + row * size, size);
    memset(row_max.data + row * size, 0, size);
  }
}

static void run_backward(const Attention *a, const Forward *checked, const View *dout,
                         const View *dlse, const View *gradients) {
  BackwardParameters p = {.forward = *checked, .dlse = dense(dlse).data};
  const View out = dense_rows(&a->out), lse = dense(&a->lse);
  set_inputs(&p.forward, a);
  set_results(&p.forward, a, &out, &lse);
  recover_sums(&p.forward, a, &lse);
  PUT(p.dout, by_head(readable(dout, a->layout), a->layout));
  PUT(p.dq, by_head(gradients[0], a->layout));
  PUT(p.dk, by_head(gradients[1], a->layout));
  PUT(p.dv, by_head(gradients[2], a->layout));
  p.shares_batch = a->k.shape[0] != checked->batch || a->v.shape[0] != checked->batch;
  launch_attention(OP_ATTENTION_BACKWARD, a, &p.forward, 0);
}

static void attention_backward(void) {
  const Attention a = given_attention();
  const Forward p = check_attention(&a, FLOATS);
  const View dout = tensor_named("dout"), dlse = tensor_named("dlse");
  require_like(&dout, &a.out, "out's");
  if (is_given(&dlse)) require_per_row(&dlse, &a, &p);
  const View gradients[] = {tensor_named("dq"), tensor_named("dk"), tensor_named("dv")};
  require_like(&gradients[0], &a.q, "q's");
  require_like(&gradients[1], &a.k, "k's");
  require_like(&gradients[2], &a.v, "v's");
  View written[3];
  for (int n = 0; n < 3; n++) require_writable(&gradients[n]);
  for (int n = 0; n < 3; n++) written[n] = dense(&gradients[n]);
  if (element_count(&a.out)) run_backward(&a, &p, &dout, &dlse, written);
  for (int n = 0; n < 3; n++) {
    const int64_t bytes = element_count(&written[n]) * written[n].item_bytes;
    if (bytes && !element_count(&a.out)) request.runner.backend->clear(written[n].data, bytes);
    write_back(&gradients[n], &written[n]);
  }
}
