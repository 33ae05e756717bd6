// Loads a kernel from bytes. These functions return NULL, or what went wrong.

typedef struct { void *library; Entry entry; int64_t scratch_bytes; } Kernel;

static _Thread_local char message[1024];
#define FAILURE(...) (snprintf(message, sizeof message, __VA_ARGS__), message)

static void *take_memory(int device, int number, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, bytes / 64 * 64 + 64);
}

static int give_memory(int device, int number, void *memory) {
  free(memory);
  return 0;
}

static void provide(void *library, const char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}

// The library is a copy of its own, so another launcher in the process may use the same file.
static const char *load_library(void **library, const void *code, size_t bytes) {
  struct stat about;
  const int file = syscall(SYS_memfd_create, "tvm_attn", MFD_CLOEXEC);  // old headers lack it
  if (file < 0 || write(file, code, bytes) != (ssize_t)bytes || fstat(file, &about)) {
    if (file >= 0) close(file);
    return FAILURE("cannot load a kernel: %m");
  }
  // dlopen knows a library by its path, and descriptors recur. So the path spells the inode.
  char path[192] = "/proc/self/fd";
  for (uint64_t bits = about.st_ino; bits; bits >>= 1) strcat(path, bits & 1 ? "/." : "/");
  sprintf(path + strlen(path), "/%d", file);
  *library = dlopen(path, RTLD_NOW);
  close(file);
  return *library ? NULL : FAILURE("cannot load a kernel: %s", dlerror());
}

static const char *load_kernel(Kernel *kernel, const void *code, size_t bytes) {
  void *library;
  const char *failure = load_library(&library, code, bytes);
  if (failure) return failure;
  provide(library, "__TVMBackendParallelLaunch", tvm_attn_parallel_launch);
  provide(library, "__TVMBackendAllocWorkspace", take_memory);
  provide(library, "__TVMBackendFreeWorkspace", give_memory);
  const int64_t *scratch = dlsym(library, SCRATCH_SYMBOL);
  *kernel = (Kernel){library, dlsym(library, ENTRY_SYMBOL), scratch ? *scratch : 0};
  return NULL;
}
