// Each thread's tiles, for `amx_model.ll`. They cannot be declared there: LLVM assumes that
// `__tls_get_addr` keeps the registers that AVX-512 adds, and a thread's first call of it does not.

__attribute__((visibility("hidden"))) void *tvm_attn_modelled_tiles(void) {
  static _Thread_local _Alignas(64) char tiles[8][16][64];
  return tiles;
}
