// Reads the files that hold code. They are checked first, since loading a damaged one may crash.

typedef struct { char *bytes; int64_t size; } Content;

// The caller frees `bytes`, which are aligned to 64. After a failure they are NULL, and errno is set.
static Content read_file(const char *path) {
  Content content = {NULL, 0};
  FILE *file = fopen(path, "rbe");
  struct stat about;
  if (file && !fstat(fileno(file), &about))
    content.bytes = aligned_alloc(64, about.st_size / 64 * 64 + 64);
  if (content.bytes) content.size = fread(content.bytes, 1, about.st_size, file);
  const int error = errno;
  if (content.bytes && ferror(file)) {
    free(content.bytes);
    content.bytes = NULL;
  }
  if (file) fclose(file);
  errno = error;
  return content;
}

// This is `zlib.adler32`. Its sums are reduced before they can overflow.
static uint32_t adler32(const char *bytes, int64_t size) {
  enum { MODULUS = 65521, RUN = 1 << 20 };
  uint64_t low = 1, high = 0;
  for (int64_t start = 0; start < size; start += RUN) {
    const int64_t stop = size - start < RUN ? size : start + RUN;
    for (int64_t n = start; n < stop; n++) {
      low += (uint8_t)bytes[n];
      high += low;
    }
    low %= MODULUS;
    high %= MODULUS;
  }
  return high << 16 | low;
}
