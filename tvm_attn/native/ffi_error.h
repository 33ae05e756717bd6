// Raises an error in tvm-ffi, without linking against its library.

#include <dlfcn.h>
#include <stddef.h>

// Returns NULL in a process that has no tvm-ffi.
static void *ffi_function(const char *name) {
  return dlsym(dlopen("libtvm_ffi.so", RTLD_NOW | RTLD_NOLOAD), name);
}

// Returns what a packed function returns after an error. `kind` names a Python exception.
static int raise_in_ffi(const char *kind, const char *text) {
  void (*set_raised)(const char *, const char *) = ffi_function("TVMFFIErrorSetRaisedFromCStr");
  if (set_raised) set_raised(kind, text);
  return -1;
}
