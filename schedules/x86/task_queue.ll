; TensorIR has no atomics on the CPU.
define linkonce_odr i64 @tvm_attn_take_task(ptr %next) {
  %task = atomicrmw add ptr %next, i64 1 monotonic
  ret i64 %task
}
