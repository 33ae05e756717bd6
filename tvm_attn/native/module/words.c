// Lists of names, which are separated by spaces.

// Whether the name is in the list.
static int is_listed(const char *list, const char *name) {
  const size_t length = strlen(name);
  for (const char *at = list; length && !strchr(name, ' ') && (at = strstr(at, name)); at++)
    if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' ')) return 1;
  return 0;
}

// Copies the name at this place of the list into `name`, and returns whether there is one.
static int name_at(const char *list, int place, char *name) {
  for (; place && *list; list++) place -= *list == ' ';
  const size_t length = strcspn(list, " ");
  memcpy(name, list, length);
  name[length] = 0;
  return length > 0;
}
