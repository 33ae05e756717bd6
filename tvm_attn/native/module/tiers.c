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

static int cpu_has(int tier) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_tiers);
  return tier >= 0 && tier < TIER_COUNT && has_tier[tier];
}

static int may_use_tiles;
static void ask_for_tiles(void) { may_use_tiles = !syscall(TILE_REQUEST); }

// For AMX this asks Linux, which cannot be undone. So it is only for a kernel that is to run.
static int cpu_runs(int tier) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (tier != TARGET_AMX || !cpu_has(tier)) return cpu_has(tier);
  pthread_once(&once, ask_for_tiles);
  return may_use_tiles;
}

static int tier_named(const char *name) {
  for (int tier = 0; tier < TIER_COUNT; tier++)
    if (!strcmp(name, TARGETS[tier])) return tier;
  return ABSENT;
}

// Returns the highest tier that TVM_ATTN_TARGET allows, or else ABSENT with a `message`.
static int highest_allowed(void) {
  const char *forced = getenv("TVM_ATTN_TARGET");
  const int tier = forced && *forced ? tier_named(forced) : TIER_COUNT - 1;
  if (tier == ABSENT) (void)FAILURE("TVM_ATTN_TARGET: '%s' is not a tier", forced);
  return tier;
}
