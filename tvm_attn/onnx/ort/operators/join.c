// The operator "Join", which is `Concat` of a past cache and new tokens. Those are [B, H, L, D] too,
// or [B, L, H * D]. ONNX Runtime's `Concat` has one thread, whereas its attention operators copy on
// all of them.

typedef struct { View past, new, present; } Join;

static void read_join_node(const void *info, void *made) {}

static void join_head(void *data, size_t head) {
  const Join *join = data;
  const int64_t b = head / join->past.shape[1], h = head % join->past.shape[1];
  const int64_t row_bytes = width_of(&join->past) * join->past.item_bytes, old = join->past.shape[2];
  if (old) memcpy(row_at(&join->present, b, h, 0), row_at(&join->past, b, h, 0), old * row_bytes);
  for (int64_t t = 0; t < join->new.shape[2]; t++)
    memcpy(row_at(&join->present, b, h, old + t), row_at(&join->new, b, h, t), row_bytes);
}

static void run_join_node(const void *made) {
  Join join = {input_at(0, "the past cache"), input_at(1, "the new tokens")};
  View *new = &join.new;
  REQUIRE(&join.past, FLOATS, "[B, H, past, D]", ANY, ANY, ANY, ANY);
  int64_t shape[] = {join.past.shape[0], join.past.shape[1], ANY, join.past.shape[3]};
  if (new->rank == 3 && shape[3]) {
    REQUIRE(new, FLOATS, "[B, L, H * D]", ANY, ANY, shape[1] * shape[3]);
    *new = heads_of(new, 0, shape[1], shape[3]);
  }
  require_tensor(new, ONLY(join.past.type), "[B, H, L, D]", 4, shape);
  shape[2] = join.past.shape[2] + new->shape[2];
  join.present = output_at(0, "the present cache", new->type, 4, shape);
  if (overlap(&join.present, &join.past))
    VALUE_ERROR("the present cache: got memory that overlaps the past one, expected its own");
  const int64_t bytes = element_count(&join.present) * new->item_bytes;
  if (bytes) run_tasks(join_head, &join, shape[0] * shape[1], bytes > SERIAL_BYTES);
}
