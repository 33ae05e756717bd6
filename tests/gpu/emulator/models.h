// What an emulated kernel may call. A group of registers is an array of their addresses.
#pragma once
#include <stdint.h>

struct Index { int x; };
struct CUtensorMap { alignas(64) char bytes[128]; };
struct Kernel { void (*run)(void **); int threads, count; const int *sizes; };

extern "C" {
extern Index threadIdx, blockIdx;
extern unsigned char *emu_shared;

int emu_barrier(int number, int threads, int vote);
void emu_pass_barrier(int number, int threads);
void emu_sync_warp();
uint64_t emu_shuffle(uint64_t value, int lane);
bool emu_any(bool vote);
uint32_t emu_shared_address(const void *pointer);
unsigned char *emu_shared_at(uint32_t address, int size);
int64_t emu_acquire(const void *address);
void emu_release(const void *address, int64_t value);

void emu_grid_barrier();
void emu_wait_for_launch();
uint32_t emu_logic(uint32_t a, uint32_t b, uint32_t c, int table);
uint32_t emu_fma_pairs(uint32_t a, uint32_t b, uint32_t c);
uint32_t emu_narrow(float value, bool is_bfloat);
void emu_load(void **into, const void *address);
void emu_store(const void *address, void **from);
uint32_t *emu_shared_word(uint32_t address);
void emu_store_shared(uint32_t address, void **from);
void emu_copy(uint32_t address, const void *source, int size, uint32_t source_size);
void emu_commit(bool is_wgmma);
void emu_wait(bool is_wgmma, int running);
void emu_ldmatrix(void **into, uint32_t address, bool transposes);
void emu_mma(void **d, void **a, void **b, void **c, bool is_bfloat);
void emu_mma_bytes(void **d, void **a, void **b, void **c, bool is_a_signed, bool is_b_signed);
void emu_wgmma(void **sums, int count, void **a, uint64_t of_a, uint64_t of_b, bool adds,
               bool is_transposed, bool is_bfloat);

void emu_barrier_init(uint32_t address, int count);
void emu_arrive(uint32_t address, int expected_bytes);
bool emu_try_wait(uint32_t address, int parity);
void emu_bulk_copy(uint32_t address, const void *source, uint32_t size, uint32_t barrier);
void emu_tma(uint32_t address, const void *map, void **coordinates, uint32_t barrier);
}
