; A traced call reports its tasks here. The events are those of `EVENTS` in parameters.py.
@tvm_attn_observer = weak global ptr null

define linkonce_odr i32 @tvm_attn_report(i64 %event, ptr %counter, i64 %count) {
entry:
  %observer = load ptr, ptr @tvm_attn_observer
  %is_traced = icmp ne ptr %observer, null
  br i1 %is_traced, label %report, label %done, !prof !{!"branch_weights", i32 1, i32 2000}
report:
  call void %observer(i64 %event, ptr %counter, i64 %count)
  br label %done
done:
  ret i32 0
}

define linkonce_odr i32 @tvm_attn_start_task() {
  call i32 @tvm_attn_report(i64 2, ptr null, i64 0)
  ret i32 0
}

; TensorIR has no atomics on the CPU.
define linkonce_odr i64 @tvm_attn_take_task(ptr %next) {
  %task = atomicrmw add ptr %next, i64 1 monotonic
  ret i64 %task
}

; This is no instruction, but LLVM moves no load across it, and keeps no vector in a register.
; A target ignores the registers that it lacks.
define linkonce_odr i32 @tvm_attn_keep_loads() {
  call void asm sideeffect "", "~{memory},~{xmm0},~{xmm1},~{xmm2},~{xmm3},~{xmm4},~{xmm5},~{xmm6},~{xmm7},~{xmm8},~{xmm9},~{xmm10},~{xmm11},~{xmm12},~{xmm13},~{xmm14},~{xmm15},~{xmm16},~{xmm17},~{xmm18},~{xmm19},~{xmm20},~{xmm21},~{xmm22},~{xmm23},~{xmm24},~{xmm25},~{xmm26},~{xmm27},~{xmm28},~{xmm29},~{xmm30},~{xmm31}"()
  ret i32 0
}

; LLVM moves no load across this either, but vectors stay in their registers.
define linkonce_odr i32 @tvm_attn_fence() {
  call void asm sideeffect "", "~{memory}"()
  ret i32 0
}

; The task waited for is running, but may share this core.
declare i32 @sched_yield()

define linkonce_odr i32 @tvm_attn_wait_for(ptr %counter, i64 %least) {
entry:
  call i32 @tvm_attn_report(i64 3, ptr %counter, i64 %least)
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
  call i32 @tvm_attn_report(i64 4, ptr %counter, i64 %count)
  store atomic i64 %count, ptr %counter release, align 8
  ret i32 0
}
