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

; The task waited for is running, but may share this core.
declare i32 @sched_yield()

define linkonce_odr i32 @tvm_attn_wait_for(ptr %counter, i64 %least) {
entry:
  br label %look
look:
  %count = load atomic i64, ptr %counter acquire, align 8
  %is_reached = icmp sge i64 %count, %least
  br i1 %is_reached, label %done, label %pause
pause:
  call i32 @sched_yield()
  br label %look
done:
  ret i32 0
}

define linkonce_odr i32 @tvm_attn_publish(ptr %counter, i64 %count) {
  store atomic i64 %count, ptr %counter release, align 8
  ret i32 0
}
