; TensorIR has no atomics on the CPU.
define linkonce_odr i64 @tvm_attn_take_task(ptr %next) {
  %task = atomicrmw add ptr %next, i64 1 monotonic
  ret i64 %task
}

; No instruction, but LLVM moves no load across it.
define linkonce_odr i32 @tvm_attn_keep_loads() {
  call void asm sideeffect "", "~{memory}"()
  ret i32 0
}
