// Whether tensors share memory. Slices of one buffer that interleave do not.

enum { MOST_TERMS = 2 * MOST_AXES + 1, OVERLAP_EFFORT = 100000 };

// A sum of terms, each from 0 to `most` times its `step`, with the largest step first.
typedef struct { int64_t step, most; } Term;
typedef struct { int count; Term terms[MOST_TERMS]; } Sum;

static void add_term(Sum *sum, int64_t step, int64_t most) {
  if (!step || !most) return;
  int n = 0;
  while (n < sum->count && sum->terms[n].step > step) n++;
  if (n == sum->count || sum->terms[n].step != step) {
    memmove(&sum->terms[n + 1], &sum->terms[n], (sum->count++ - n) * sizeof(Term));
    sum->terms[n] = (Term){step, 0};
  }
  sum->terms[n].most += most;
}

static int64_t largest(const Sum *sum, int first) {
  int64_t total = 0;
  for (int n = first; n < sum->count; n++) total += sum->terms[n].step * sum->terms[n].most;
  return total;
}

// Adds the offsets of the tensor's bytes to the sum, and returns the lowest address among them.
static int64_t add_bytes(Sum *sum, const View *view) {
  int64_t lowest = (intptr_t)view->data;
  for (int n = 0; n < view->rank; n++) {
    const int64_t step = view->strides[n] * view->item_bytes, most = view->shape[n] - 1;
    add_term(sum, labs(step), most);
    if (step < 0) lowest += step * most;
  }
  add_term(sum, 1, view->item_bytes - 1);
  return lowest;
}

// Whether the terms from `first` on can add up to `target`, or it takes too long to tell.
static int can_reach(const Sum *sum, int first, int64_t target, int *effort) {
  if (target < 0 || target > largest(sum, first)) return 0;
  if (first == sum->count) return 1;
  const Term term = sum->terms[first];
  const int64_t rest = largest(sum, first + 1);
  int64_t times = target / term.step < term.most ? target / term.step : term.most;
  for (; times >= 0 && target - times * term.step <= rest; times--)
    if (--*effort < 0 || can_reach(sum, first + 1, target - times * term.step, effort)) return 1;
  return 0;
}

// A byte that is counted up from the start of one tensor meets a byte that is counted down from the
// end of the other if the two offsets add up to the distance between those addresses.
static int overlap(const View *a, const View *b) {
  if (!element_count(a) || !element_count(b)) return 0;
  Sum sum = {0};
  const int64_t lowest = add_bytes(&sum, b);
  const int64_t last = lowest + largest(&sum, 0);
  int effort = OVERLAP_EFFORT;
  return can_reach(&sum, 0, last - add_bytes(&sum, a), &effort);
}

// Whether some axis has a stride within the span of the axes with smaller strides.
static int overlaps_itself(const View *view) {
  if (!element_count(view)) return 0;
  for (int n = 0; n < view->rank; n++) {
    int64_t span = 1;
    for (int m = 0; m < view->rank; m++)
      if (m != n && labs(view->strides[m]) <= labs(view->strides[n]))
        span += labs(view->strides[m]) * (view->shape[m] - 1);
    if (view->shape[n] > 1 && labs(view->strides[n]) < span) return 1;
  }
  return 0;
}
