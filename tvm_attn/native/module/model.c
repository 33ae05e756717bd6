// Opens a compiled model, as `runtime/model/loader.py` does. It reads the index in the file,
// which `runtime/model/index.py` writes, and not its manifest.

typedef struct { int64_t offset, count; } Blob;  // The offset counts from the file's start.

// `sizes` has the register of each dynamic size, and -1 for a fixed one. The plan pauses before it
// writes an output, whose memory the caller then provides.
typedef struct { int64_t name, dtype, rank, declared, sizes, address, pause; } Port;

// It names the node of the instruction at this position of the plan.
typedef struct { int64_t text, position; } Label;

typedef struct {
  int64_t machine, tier, driver_bytes, slots, alignment;
  Blob plan, registers, kernels, labels, inputs, outputs;
} Index;

// This is the last blob.
typedef struct { int64_t index, checksum, unused[4]; char magic[16]; } Footer;
typedef struct { int64_t manifest; char digest[32]; int64_t format; char magic[16]; } Trailer;

typedef struct { void *memory; int64_t bytes; } Slot;
typedef struct Slots { struct Slots *next; Slot slots[]; } Slots;  // the memory of one run

// Models of one release share a driver, and so share its threads. It is never unloaded.
typedef struct Driver {
  struct Driver *earlier;
  const char *(*load)(Kernel *, const void *code, int64_t bytes);
  void (*free)(Kernel *, int64_t kernel_count, Slot *, int64_t slot_count);
  const char *(*run)(const int64_t *plan, int64_t *position, int64_t stop, int64_t *registers,
                     const Kernel *, Slot *, int64_t threads);
  int64_t size;
  char code[];
} Driver;

struct tvm_attn_model {
  Content file;
  const Index *index;
  const Driver *driver;
  Kernel *kernels;
  tvm_attn_argument *inputs, *outputs;
  pthread_mutex_t lock;
  Slots *idle;
};

#define AT(type, model, offset) ((const type *)((model)->file.bytes + (offset)))

static void *zeroed(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) MEMORY_ERROR();
  return memory;
}

static const Index *checked_index(const char *path, Content file) {
  Trailer trailer = {0};
  if (file.size >= (int64_t)sizeof trailer)
    memcpy(&trailer, file.bytes + file.size - sizeof trailer, sizeof trailer);
  if (strncmp(trailer.magic, MODEL_MAGIC, sizeof trailer.magic))
    VALUE_ERROR("%s is not a model from `tvm-attn compile`, or is cut off", path);
  if (trailer.format != MODEL_FORMAT)
    VALUE_ERROR("%s has format %ld, and this release reads up to %d", path, trailer.format,
                MODEL_FORMAT);
  if (trailer.manifest > (int64_t)sizeof(Footer) && trailer.manifest < file.size &&
      trailer.manifest % sizeof(Footer) == 0) {
    const int64_t size = trailer.manifest - sizeof(Footer);
    const Footer *footer = (const Footer *)(file.bytes + size);
    if (strncmp(footer->magic, INDEX_MAGIC, sizeof footer->magic))
      VALUE_ERROR("%s has no index that this release's C API reads; compile it again", path);
    const int64_t start = footer->index;
    if (start > 0 && start < size && footer->checksum == adler32(file.bytes, size) + start)
      return (const Index *)(file.bytes + start);
  }
  VALUE_ERROR("%s is damaged: it does not match its checksum", path);
}

static const char *find_driver(const Driver **found, const char *code, int64_t size) {
  static Driver *newest;
  for (*found = newest; *found; *found = (*found)->earlier)
    if ((*found)->size == size && !memcmp((*found)->code, code, size)) return NULL;
  void *library;
  Driver *driver = malloc(sizeof *driver + size);
  const char *failure = driver ? load_library(&library, code, size) : "no memory for its driver";
  if (failure) {
    free(driver);
    return failure;
  }
  *driver = (Driver){newest, dlsym(library, "tvm_attn_model_load"),
                     dlsym(library, "tvm_attn_model_free"), dlsym(library, "tvm_attn_model_run"), size};
  memcpy(driver->code, code, size);
  *found = newest = driver;
  return NULL;
}

static tvm_attn_argument *list_arguments(const tvm_attn_model *model, Blob ports) {
  tvm_attn_argument *list = zeroed(ports.count, sizeof *list);
  for (int64_t n = 0; n < ports.count; n++) {
    const Port *port = AT(Port, model, ports.offset) + n;
    list[n] = (tvm_attn_argument){
        AT(char, model, port->name), .ndim = port->rank, .shape = AT(int64_t, model, port->declared)};
    memcpy(&list[n].dtype, &port->dtype, sizeof list[n].dtype);
  }
  return list;
}

typedef struct { const char *path; tvm_attn_model **model; } Opening;

static void open_model(const void *data) {
  const Opening *opening = data;
  const char *path = opening->path;
  if (!path || !opening->model) TYPE_ERROR("got a null pointer, expected a path and a place");
  tvm_attn_model *model = *opening->model = zeroed(0, sizeof *model);
  pthread_mutex_init(&model->lock, NULL);
  model->file = read_file(path);
  if (!model->file.bytes) VALUE_ERROR("cannot read %s: %m", path);
  const Index *index = model->index = checked_index(path, model->file);
  const char *machine = AT(char, model, index->machine), *tier = AT(char, model, index->tier);
  struct utsname here;
  if (uname(&here) || strcmp(machine, here.machine) || !cpu_runs(tier_named(tier)))
    VALUE_ERROR("%s is for %s, %s, which this CPU does not run; compile it with another --target",
                path, machine, tier);
  model->inputs = list_arguments(model, index->inputs);
  model->outputs = list_arguments(model, index->outputs);
  model->kernels = zeroed(index->kernels.count, sizeof(Kernel));
  pthread_mutex_lock(&loading);
  const char *failure = find_driver(&model->driver, model->file.bytes, index->driver_bytes);
  pthread_mutex_unlock(&loading);
  const Blob *code = AT(Blob, model, index->kernels.offset);
  for (int64_t n = 0; !failure && n < index->kernels.count; n++)
    failure = model->driver->load(&model->kernels[n], AT(char, model, code[n].offset), code[n].count);
  if (failure) VALUE_ERROR("%s: %s", path, failure);
}

void tvm_attn_close_model(tvm_attn_model *model) {
  if (!model) return;
  if (model->driver) model->driver->free(model->kernels, model->index->kernels.count, NULL, 0);
  while (model->idle) {
    Slots *slots = model->idle;
    model->idle = slots->next;
    model->driver->free(NULL, 0, slots->slots, model->index->slots);
    free(slots);
  }
  free(model->kernels);
  free(model->inputs);
  free(model->outputs);
  free(model->file.bytes);
  free(model);
}

tvm_attn_status tvm_attn_open_model(const char *path, tvm_attn_model **model) {
  if (model) *model = NULL;
  const tvm_attn_status status = attempt(open_model, &(Opening){path, model});
  if (status && model) {
    tvm_attn_close_model(*model);
    *model = NULL;
  }
  return status;
}

size_t tvm_attn_model_inputs(const tvm_attn_model *model, const tvm_attn_argument **list) {
  if (list) *list = model ? model->inputs : NULL;
  return model ? model->index->inputs.count : 0;
}

size_t tvm_attn_model_outputs(const tvm_attn_model *model, const tvm_attn_argument **list) {
  if (list) *list = model ? model->outputs : NULL;
  return model ? model->index->outputs.count : 0;
}
