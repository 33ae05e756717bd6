// One run of a compiled model.

// `tvm_attn_run_model` frees all that a run holds, however it ends.
typedef struct {
  tvm_attn_model *model;
  Arguments arguments;
  const DLTensor *inputs;
  size_t input_count, output_count;
  DLManagedTensor **outputs;
  int64_t *registers, position, threads;
  void **copies;  // of the inputs that are not dense or not aligned
  Slots *slots;
} Run;

typedef struct { DLManagedTensor tensor; int64_t shape_and_strides[]; } Output;

static void free_output(DLManagedTensor *output) {
  free(output->dl_tensor.data);
  free(output);
}

// Puts an input's sizes and address into their registers. A size not yet seen is negative there.
static void feed(Run *run, size_t place) {
  const tvm_attn_model *model = run->model;
  const Port *port = AT(Port, model, model->index->inputs.offset) + place;
  const tvm_attn_argument *declared = &model->inputs[place];
  const char *name = declared->name;
  if (device_of(name, &run->inputs[place]).device_type != kDLCPU)
    VALUE_ERROR("%s: got a tensor on a GPU, expected one on the CPU", name);
  const View view = view_of(name, &run->inputs[place]);
  if (!is_same_dtype(view.dtype, declared->dtype))
    TYPE_ERROR("%s: got %s, expected %s", name, dtype_text(view.dtype).text,
               dtype_text(declared->dtype).text);
  const int64_t *registers = AT(int64_t, model, port->sizes);
  int fits = view.rank == declared->ndim;
  for (int n = 0; fits && n < view.rank; n++)
    fits = registers[n] >= 0 || view.shape[n] == declared->shape[n];
  if (!fits)
    VALUE_ERROR("%s: got shape %s, expected %s", name, sizes_text(view.rank, view.shape).text,
                sizes_text(declared->ndim, declared->shape).text);
  for (int n = 0; n < view.rank; n++) {
    if (registers[n] < 0) continue;
    int64_t *size = &run->registers[registers[n]];
    if (*size >= 0 && *size != view.shape[n])
      VALUE_ERROR("%s: got %ld along axis %d, but an earlier axis with that name has %ld", name,
                  view.shape[n], n, *size);
    *size = view.shape[n];
  }
  View placed = view;
  if (!is_dense(&view) || !view.data || (uintptr_t)view.data % model->index->alignment) {
    placed.data = run->copies[place] = allocate_on_cpu(element_count(&view) * view.item_bytes);
    set_dense_strides(&placed);
    copy_on_cpu(&placed, &view);
  }
  run->registers[port->address] = (intptr_t)placed.data;
}

// In a label, "<<n>>" stands for the value of register n.
__attribute__((noreturn)) static void refuse_run(const Run *run, const char *failure) {
  if (!strcmp(failure, "out of memory")) MEMORY_ERROR();
  const Label *label = AT(Label, run->model, run->model->index->labels.offset);
  while (label->position != run->position) label++;
  struct { char text[sizeof message]; } filled = {""};
  for (const char *at = AT(char, run->model, label->text); *at; at++) {
    int64_t number;
    int length = 0;
    sscanf(at, "<<%ld>>%n", &number, &length);
    if (length && number >= 0 && number < run->model->index->registers.count) {
      APPEND(filled, "%ld", run->registers[number]);
      at += length - 1;
    } else {
      APPEND(filled, "%c", *at);
    }
  }
  VALUE_ERROR("%s%s%s", filled.text, *filled.text && *failure ? ": " : "", failure);
}

static void run_to(Run *run, int64_t stop) {
  const tvm_attn_model *model = run->model;
  const char *failure = model->driver->run(
      AT(int64_t, model, model->index->plan.offset), &run->position, stop, run->registers,
      model->kernels, run->slots->slots, run->threads);
  if (failure) refuse_run(run, failure);
}

static void make_output(Run *run, size_t place, const Port *port) {
  const int rank = port->rank;
  Output *output = zeroed(0, sizeof *output + 2 * rank * sizeof(int64_t));
  int64_t *shape = output->shape_and_strides, *strides = shape + rank, count = 1;
  const DLDataType dtype = run->model->outputs[place].dtype;
  output->tensor = (DLManagedTensor){{NULL, {kDLCPU, 0}, rank, dtype, shape, strides}, NULL, free_output};
  run->outputs[place] = &output->tensor;
  for (int n = rank - 1; n >= 0; n--) {
    shape[n] = run->registers[AT(int64_t, run->model, port->sizes)[n]];
    strides[n] = count;
    count *= shape[n];
  }
  if (count > MOST_ELEMENTS) MEMORY_ERROR();
  output->tensor.dl_tensor.data = allocate_on_cpu(count * dtype.bits / 8);
  run->registers[port->address] = (intptr_t)output->tensor.dl_tensor.data;
}

static void follow_plan(Run *run) {
  const Index *index = run->model->index;
  const Port *ports = AT(Port, run->model, index->outputs.offset);
  for (size_t made = 0; made < run->output_count; made++) {
    size_t next = run->output_count;  // It becomes the output whose pause comes first.
    for (size_t n = 0; n < run->output_count; n++)
      if (!run->outputs[n] && (next == run->output_count || ports[n].pause < ports[next].pause))
        next = n;
    run_to(run, ports[next].pause);
    make_output(run, next, &ports[next]);
  }
  run_to(run, index->plan.count);
}

static void run_model(const void *data) {
  Run *run = (Run *)data;
  tvm_attn_model *model = run->model;
  if (!model) TYPE_ERROR("model: got null, expected one from tvm_attn_open_model");
  const Index *index = model->index;
  if (run->input_count != (size_t)index->inputs.count || (run->input_count && !run->inputs))
    VALUE_ERROR("inputs: got %zu, expected %ld", run->inputs ? run->input_count : 0,
                index->inputs.count);
  if (run->output_count != (size_t)index->outputs.count || !run->outputs)
    VALUE_ERROR("outputs: got room for %zu, expected %ld", run->outputs ? run->output_count : 0,
                index->outputs.count);
  check_options(&run->arguments);
  run->threads = threads_option();
  run->copies = zeroed(run->input_count, sizeof *run->copies);
  run->registers = zeroed(index->registers.count, sizeof(int64_t));
  memcpy(run->registers, AT(char, model, index->registers.offset), index->registers.count * 8);
  run->registers[0] = (intptr_t)model->file.bytes;
  for (size_t place = 0; place < run->input_count; place++) {
    const Port *port = AT(Port, model, index->inputs.offset) + place;
    for (const int64_t *at = AT(int64_t, model, port->sizes), *end = at + port->rank; at < end; at++)
      if (*at >= 0) run->registers[*at] = -1;
  }
  for (size_t place = 0; place < run->input_count; place++) feed(run, place);
  pthread_mutex_lock(&model->lock);
  run->slots = model->idle;
  if (run->slots) model->idle = run->slots->next;
  pthread_mutex_unlock(&model->lock);
  if (!run->slots) run->slots = zeroed(0, sizeof(Slots) + index->slots * sizeof(Slot));
  follow_plan(run);
}

tvm_attn_status tvm_attn_run_model(
    tvm_attn_model *model, const DLTensor *inputs, size_t input_count, DLManagedTensor **outputs,
    size_t output_count, const tvm_attn_option *options, size_t count) {
  static const Function function = {"tvm_attn_run_model", "", "threads"};
  Run run = {model, {&function, NULL, options, count}, inputs, input_count, output_count, outputs};
  for (size_t n = 0; outputs && n < output_count; n++) outputs[n] = NULL;
  const tvm_attn_status status = attempt(run_model, &run);
  for (size_t n = 0; status && outputs && n < output_count; n++) {
    if (outputs[n]) free_output(outputs[n]);
    outputs[n] = NULL;
  }
  for (size_t n = 0; run.copies && n < input_count; n++) free(run.copies[n]);
  free(run.copies);
  free(run.registers);
  if (run.slots) {  // They keep their memory for the next run.
    pthread_mutex_lock(&model->lock);
    run.slots->next = model->idle;
    model->idle = run.slots;
    pthread_mutex_unlock(&model->lock);
  }
  return status;
}
