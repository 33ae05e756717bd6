// Finds out which tiers this CPU runs, from the same flags as `runtime/cpu.py`.

static char has_tier[TIER_COUNT] = {1};  // Every CPU runs the first.

static int has_all(const char *flags, const char *needed) {
  char flag[32];
  for (int n = 0; name_at(needed, n, flag); n++)
    if (!is_listed(flags, flag)) return 0;
  return 1;
}

static void find_tiers(void) {
  FILE *file = fopen("/proc/cpuinfo", "re");
  char *line = NULL;
  size_t room = 0;
  while (file && getline(&line, &room, file) > 0) {
    if (strncmp(line, "flags", strlen("flags"))) continue;
    line[strcspn(line, "\n")] = 0;
    for (int tier = 1; tier < TIER_COUNT; tier++) has_tier[tier] = has_all(line, TIER_FLAGS[tier]);
    break;
  }
  free(line);
  if (file) fclose(file);
}

// Linux is asked for AMX only when that tier is in question, since it cannot be given back.
static int cpu_runs(int tier) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static atomic_int may_use_tiles;
  pthread_once(&once, find_tiers);
  if (tier < 0 || tier >= TIER_COUNT || !has_tier[tier]) return 0;
  if (tier == TARGET_AMX && !may_use_tiles) may_use_tiles = !syscall(TILE_REQUEST);
  return tier != TARGET_AMX || may_use_tiles;
}

static int tier_named(const char *name) {
  for (int tier = 0; tier < TIER_COUNT; tier++)
    if (!strcmp(name, TARGETS[tier])) return tier;
  return ABSENT;
}
