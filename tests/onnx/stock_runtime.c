// Runs encoders on stock ONNX Runtime, all in one process and with one set of options.
// Its arguments are pairs of a library and a model. It writes each model's output to stdout.
//
// The wheel has no header, so this names the functions of `OrtApi` by their places.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum {
  ERROR_MESSAGE = 2, CREATE_ENV = 3, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10,
  TENSOR_WITH_DATA = 49, TENSOR_DATA = 51, ELEMENT_COUNT = 64, TENSOR_INFO = 65, CPU_MEMORY = 69,
  REGISTER_LIBRARY = 228,
};
enum { API_VERSION = 17, LOG_ERRORS = 3, INT64 = 7, TOKENS = 40 };

void *const *(*const *OrtGetApiBase(void))(uint32_t);
static void *const *api;
#define API(place, ...) ((void *(*)(__VA_ARGS__))api[place])

static void check(void *status) {
  if (!status) return;
  fputs(API(ERROR_MESSAGE, void *)(status), stderr);
  exit(1);
}

int main(int count, char **arguments) {
  api = OrtGetApiBase()[0](API_VERSION);
  void *env, *options, *memory, *inputs[3];
  check(API(CREATE_ENV, int, const char *, void **)(LOG_ERRORS, "test", &env));
  check(API(CREATE_OPTIONS, void **)(&options));
  check(API(CPU_MEMORY, int, int, void **)(0, 0, &memory));
  for (int n = 1; n < count; n += 2)
    check(API(REGISTER_LIBRARY, void *, const char *)(options, arguments[n]));

  const char *names[] = {"input_ids", "attention_mask", "token_type_ids"}, *wanted = "last_hidden_state";
  int64_t values[3][TOKENS] = {{0}}, shape[] = {1, TOKENS};
  for (int t = 0; t < TOKENS; t++) {
    values[0][t] = 1000 + t;
    values[1][t] = 1;
  }
  for (int n = 0; n < 3; n++)
    check(API(TENSOR_WITH_DATA, void *, void *, size_t, int64_t *, size_t, int, void **)(
        memory, values[n], sizeof values[n], shape, 2, INT64, &inputs[n]));

  for (int n = 2; n < count; n += 2) {
    void *session, *out = NULL, *data, *info;
    size_t elements;
    check(API(CREATE_SESSION, void *, const char *, void *, void **)(env, arguments[n], options, &session));
    check(API(RUN, void *, void *, const char **, void **, size_t, const char **, size_t, void **)(
        session, NULL, names, inputs, 3, &wanted, 1, &out));
    check(API(TENSOR_DATA, void *, void **)(out, &data));
    check(API(TENSOR_INFO, void *, void **)(out, &info));
    check(API(ELEMENT_COUNT, void *, size_t *)(info, &elements));
    fwrite(data, sizeof(float), elements, stdout);
  }
}
