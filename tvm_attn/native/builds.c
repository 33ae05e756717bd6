// Loads the best of a kernel's builds that this CPU runs.

#include "targets.h"

#include "module/words.c"
#include "module/tiers.c"

// A kernel has one build for each tier that changes its code, with the lowest first. Offsets count
// from this table.
typedef struct { int64_t count; struct { int64_t tier, offset, bytes; } builds[]; } Builds;

// This declares the table at the start of a file that `relax/native.py` has written.
#define EMBED_BUILDS(name)                                                                      \
  __asm__(".pushsection .rodata\n.balign 8\n" #name ": .incbin \"" #name "\"\n.popsection"); \
  extern const Builds name __attribute__((visibility("hidden")))

// Returns NULL, or what went wrong.
static const char *load_best(Kernel *kernel, const Builds *all) {
  const int best = all->count > 1 ? highest_allowed() : TIER_COUNT - 1;
  if (best == ABSENT) return message;
  int64_t n = all->count - 1;
  while (n && (all->builds[n].tier > best || !cpu_runs(all->builds[n].tier))) n--;
  if (!cpu_runs(all->builds[n].tier))
    return FAILURE("this CPU lacks instructions of %s, which the kernel was built for",
                   TARGETS[all->builds[n].tier]);
  return load_kernel(kernel, (const char *)all + all->builds[n].offset, all->builds[n].bytes);
}
