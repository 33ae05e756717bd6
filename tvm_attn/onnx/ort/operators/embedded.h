// What `library.py` links to the operators: their domain, and the kernels of one model.

typedef struct {
  int op, type, head_dim, value_dim, mask, softcap;  // as in a `Spec`
  int tier;
  const char *code, *end;
} Embedded;

#define HIDDEN __attribute__((visibility("hidden")))

extern const char DOMAIN_NAME[];
extern const Embedded EMBEDDED[];  // The best tier comes first, and the last entry has no code.
extern void *LOADED[];             // a kernel for each of those, once it is in use
