// Stands in for libcuda.so.1, as one GPU of sm90.
//
// Stream 0 runs its work at once. Any other keeps it until something waits for that stream, so work
// on the wrong one shows. Device memory lies between guard pages, and the host cannot read it.
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <mutex>
#include <utility>

#include "instructions.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_IMAGE = 200, NOT_FOUND = 500 };
enum { LAUNCH_FAILED = 719, NOT_WHILE_CAPTURING = 900, PAGE = 4096 };

using Work = std::vector<std::function<void()>>;
struct Stream { Work work, graph; bool is_capturing = false; };
struct Function { const Kernel *kernel; int most_shared_bytes = 48 * 1024; };
struct Allocation { char *start; size_t size; bool is_in_graph; };

static std::recursive_mutex lock;
static std::map<void *, Stream> streams;
static std::map<char *, Allocation> allocations;
static thread_local int contexts;
static std::string last_failure;
// `emu_grids` has the blocks of the latest launches, and 0 for a memset.
extern "C" { long emu_waits, emu_launches, emu_queued, emu_grids[64]; }

#define ENTER std::lock_guard guard(lock); if (!contexts) return INVALID_CONTEXT

static void perform(const Work &work) {
  for (auto &[_, one] : allocations) mprotect(one.start, one.size, PROT_READ | PROT_WRITE);
  for (auto &step : work) step();
  for (auto &[_, one] : allocations) mprotect(one.start, one.size, PROT_NONE);
}

// Launches are held back until it is clear that no further one overlaps them.
static thread_local Work chain;
static thread_local void *chain_stream;
static int enqueue(void *handle, std::function<void()> step);

static void end_chain() {
  if (!chain.empty()) enqueue(chain_stream, [launches = std::exchange(chain, {})] { run_chain(launches); });
}

static int enqueue(void *handle, std::function<void()> step) {
  end_chain();
  Stream &stream = streams[handle];
  if (stream.is_capturing) stream.graph.push_back(step);
  else if (handle) stream.work.push_back(step);
  else perform({step});
  return 0;
}

static int finish(Stream &stream) {
  if (stream.is_capturing) return NOT_WHILE_CAPTURING;
  perform(std::exchange(stream.work, {}));
  if (failure.empty()) return 0;
  last_failure = "the emulator found " + std::exchange(failure, "");
  return LAUNCH_FAILED;
}

extern "C" {

int cuInit(unsigned) { return !dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD); }
int cuGetErrorString(int code, const char **text) {
  *text = code == LAUNCH_FAILED ? last_failure.c_str() : "an error of the emulator's driver";
  return 0;
}
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int index) { return *device = index; }
int cuDeviceGetName(char *name, int size, int) { return strncpy(name, "emulator", size), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) {
  const std::map<int, int> values = {{16, 2}, {75, 9}, {76, 0}};  // multiprocessors, and the version
  return values.count(attribute) ? *value = values.at(attribute), 0 : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &lock, 0; }
int cuCtxPushCurrent_v2(void *context) { return context == &lock ? contexts++, 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) {
  ENTER;
  end_chain();
  return *context = &lock, contexts--, 0;
}

int cuStreamCreate(void **stream, unsigned) { ENTER; return streams[*stream = new char], 0; }
int cuStreamSynchronize(void *stream) { ENTER; return end_chain(), emu_waits++, finish(streams[stream]); }
int cuCtxSynchronize() {
  ENTER;
  emu_waits++;
  for (auto &[_, stream] : streams)
    if (int error = finish(stream)) return error;
  return 0;
}

int cuStreamIsCapturing(void *stream, int *state) { ENTER; return *state = streams[stream].is_capturing, 0; }
int cuStreamBeginCapture_v2(void *stream, int) { ENTER; return streams[stream].is_capturing = true, 0; }
int cuStreamEndCapture(void *stream, Work **graph) {
  ENTER;
  *graph = new Work(std::exchange(streams[stream].graph, {}));
  return streams[stream].is_capturing = false;
}
int cuGraphInstantiateWithFlags(Work **runnable, Work *graph, uint64_t) { return *runnable = graph, 0; }
int cuGraphLaunch(Work *graph, void *stream) {
  ENTER;
  for (auto &step : *graph) enqueue(stream, step);
  return 0;
}

int cuMemHostAlloc(void **memory, size_t size, unsigned) { ENTER; return *memory = memset(malloc(size), 0xFF, size), 0; }
int cuMemHostGetDevicePointer_v2(void **pointer, void *memory, unsigned) { return *pointer = memory, 0; }

int cuMemPoolCreate(void **pool, const int *properties) {
  ENTER;
  return *pool = &allocations, properties[0] == 1 && properties[2] == 1 ? 0 : INVALID_VALUE;
}
int cuMemPoolSetAttribute(void *, int attribute, void *) { return attribute == 4 ? 0 : INVALID_VALUE; }

int cuMemAllocFromPoolAsync(char **pointer, size_t size, void *pool, void *stream) {
  ENTER;
  if (pool != &allocations) return INVALID_VALUE;
  const size_t room = (size + PAGE - 1) / PAGE * PAGE;
  void *mapped = mmap(nullptr, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (!size || mapped == MAP_FAILED) return size ? OUT_OF_MEMORY : INVALID_VALUE;
  char *start = (char *)mapped + PAGE;
  if (room < 1 << 26) {
    mprotect(start, room, PROT_READ | PROT_WRITE);
    memset(start, 0xFF, room);
    mprotect(start, room, PROT_NONE);
  }
  allocations[*pointer = start + (room - size) / 16 * 16] = {start, room, streams[stream].is_capturing};
  return 0;
}

int cuMemFreeAsync(char *pointer, void *stream) {
  ENTER;
  if (streams[stream].is_capturing) return allocations.at(pointer).is_in_graph ? 0 : INVALID_VALUE;
  return enqueue(stream, [=] {
    munmap(allocations.at(pointer).start - PAGE, allocations.at(pointer).size + 2 * PAGE);
    allocations.erase(pointer);
  });
}

int cuMemsetD8Async(void *target, unsigned char value, size_t size, void *stream) {
  ENTER;
  emu_grids[emu_queued++ % 64] = 0;
  return enqueue(stream, [=] { memset(target, value, size); });
}
int cuMemcpyDtoHAsync_v2(void *target, const void *source, size_t size, void *stream) {
  ENTER;
  return enqueue(stream, [=] { memcpy(target, source, size); }), cuStreamSynchronize(stream);
}
int cuMemcpyHtoDAsync_v2(void *target, const void *source, size_t size, void *stream) {
  return cuMemcpyDtoHAsync_v2(target, source, size, stream);
}

int cuModuleLoadData(void **module, const Elf64_Ehdr *image) {
  ENTER;
  if (memcmp(image, ELFMAG, SELFMAG)) return INVALID_IMAGE;
  // The file stays open, or the loader would take the next one of its name for it.
  const int file = memfd_create("image", MFD_CLOEXEC);
  write(file, image, image->e_shoff + image->e_shnum * image->e_shentsize);
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? 0 : INVALID_IMAGE;
}
int cuModuleGetFunction(Function **function, void *module, const char *name) {
  *function = new Function{(const Kernel *)dlsym(module, (std::string(name) + "_described").c_str())};
  return (*function)->kernel ? 0 : NOT_FOUND;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) {
  if (attribute != 8 || value > MOST_SHARED_BYTES) return INVALID_VALUE;
  return function->most_shared_bytes = value, 0;
}

struct LaunchAttribute { int id, padding, value[16]; };
struct LaunchConfig { unsigned blocks[3], threads[3], shared_bytes; void *stream; LaunchAttribute *attributes; unsigned count; };
enum { COOPERATES = 2, OVERLAPS = 6, TOO_MANY_BLOCKS = 720 };

int cuLaunchKernelEx(const LaunchConfig *given, Function *function, void **values, void **) {
  ENTER;
  const LaunchConfig config = *given;
  const Kernel *launched = function->kernel;
  const int kind = config.count ? config.attributes->id * config.attributes->value[0] : 0;
  if (!config.blocks[0] || config.blocks[1] * config.blocks[2] * config.threads[1] * config.threads[2] != 1 ||
      config.threads[0] != launched->threads || config.shared_bytes > function->most_shared_bytes)
    return INVALID_VALUE;
  if (kind == COOPERATES && config.blocks[0] > 2 * RESIDENT) return TOO_MANY_BLOCKS;
  std::vector<CUtensorMap> copies(launched->count);
  for (int n = 0; n < launched->count; n++) memcpy(&copies[n], values[n], launched->sizes[n]);
  emu_launches++, emu_grids[emu_queued++ % 64] = config.blocks[0];
  if (kind != OVERLAPS || chain.size() == LONGEST_CHAIN) end_chain();
  chain_stream = config.stream;
  chain.push_back([=]() mutable {
    std::vector<void *> addresses;
    for (auto &copy : copies) addresses.push_back(&copy);
    cooperating = kind == COOPERATES ? config.blocks[0] : 0, grid_meeting = {};
    run_grid(launched, addresses.data(), config.blocks[0], config.shared_bytes);
  });
  return 0;
}

// The kernels of older bundles call this one.
int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, void *stream, void **values, void **) {
  const LaunchConfig config = {{x, y, z}, {threads, threads_y, threads_z}, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, values, nullptr);
}

int cuTensorMapEncodeTiled(TensorMap *map, int type, unsigned rank, const char *start, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int, int fill) {
  ENTER;
  bool is_valid = type == 1 && rank == 4 && swizzle == 3 && !interleave && !fill && (uintptr_t)map % 64 == 0;
  is_valid &= start && (uintptr_t)start % 16 == 0 && box[0] == 64 && box[1] <= 256 && box[2] * box[3] == 1;
  *map = {start, {}, {2}, box[1]};
  for (int n = 0; n < 4; n++) {
    map->sizes[n] = sizes[n];
    if (n) map->strides[n] = strides[n - 1];
    is_valid &= sizes[n] && sizes[n] <= 1ull << 32 && steps[n] == 1;
    is_valid &= !n || (strides[n - 1] % 16 == 0 && strides[n - 1] < 1ull << 40);
  }
  return is_valid ? 0 : INVALID_VALUE;
}
}
