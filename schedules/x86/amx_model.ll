; What the tile instructions compute, for CPUs that lack them. It needs bf16_dot_model.ll, and so
; rounds its sums in another order than the hardware.
declare ptr @tvm_attn_modelled_tiles() nounwind willreturn memory(none)
declare <16 x float> @tvm_attn_bf16_dot(<16 x float>, <16 x i32>, <16 x i32>)

define internal ptr @tile(i8 %number) {
  %all = call ptr @tvm_attn_modelled_tiles()
  %tile = getelementptr [16 x <16 x i32>], ptr %all, i8 %number
  ret ptr %tile
}

define internal void @copy_rows(ptr %to, i64 %to_stride, ptr %from, i64 %from_stride) {
entry:
  br label %row
row:
  %n = phi i64 [ 0, %entry ], [ %next, %row ]
  %from.offset = mul i64 %n, %from_stride
  %to.offset = mul i64 %n, %to_stride
  %from.row = getelementptr i8, ptr %from, i64 %from.offset
  %to.row = getelementptr i8, ptr %to, i64 %to.offset
  %bytes = load <64 x i8>, ptr %from.row, align 1
  store <64 x i8> %bytes, ptr %to.row, align 1
  %next = add i64 %n, 1
  %is_done = icmp eq i64 %next, 16
  br i1 %is_done, label %done, label %row
done:
  ret void
}

define linkonce_odr i32 @tvm_attn_tilezero(i8 %number) {
  %tile = call ptr @tile(i8 %number)
  call void @llvm.memset.p0.i64(ptr %tile, i8 0, i64 1024, i1 false)
  ret i32 0
}

define linkonce_odr i32 @tvm_attn_tileloadd64(i8 %number, ptr %from, i64 %stride) {
  %tile = call ptr @tile(i8 %number)
  call void @copy_rows(ptr %tile, i64 64, ptr %from, i64 %stride)
  ret i32 0
}

define linkonce_odr i32 @tvm_attn_tilestored64(i8 %number, ptr %to, i64 %stride) {
  %tile = call ptr @tile(i8 %number)
  call void @copy_rows(ptr %to, i64 %stride, ptr %tile, i64 64)
  ret i32 0
}

define internal <16 x i32> @add_pairs(<16 x i32> %sums, <16 x i32> %left, <16 x i32> %right) {
  %reals = bitcast <16 x i32> %sums to <16 x float>
  %result = call <16 x float> @tvm_attn_bf16_dot(<16 x float> %reals, <16 x i32> %left, <16 x i32> %right)
  %bits = bitcast <16 x float> %result to <16 x i32>
  ret <16 x i32> %bits
}

define internal <16 x i32> @add_byte(<16 x i32> %sums, <16 x i32> %signed, <16 x i32> %unsigned, <16 x i32> %shift) {
  %signed.top = shl <16 x i32> %signed, %shift
  %unsigned.top = shl <16 x i32> %unsigned, %shift
  %left = ashr <16 x i32> %signed.top, splat (i32 24)
  %right = lshr <16 x i32> %unsigned.top, splat (i32 24)
  %product = mul <16 x i32> %left, %right
  %result = add <16 x i32> %sums, %product
  ret <16 x i32> %result
}

define internal <16 x i32> @add_bytes(<16 x i32> %sums, <16 x i32> %left, <16 x i32> %right) {
  %one = call <16 x i32> @add_byte(<16 x i32> %sums, <16 x i32> %left, <16 x i32> %right, <16 x i32> splat (i32 0))
  %two = call <16 x i32> @add_byte(<16 x i32> %one, <16 x i32> %left, <16 x i32> %right, <16 x i32> splat (i32 8))
  %three = call <16 x i32> @add_byte(<16 x i32> %two, <16 x i32> %left, <16 x i32> %right, <16 x i32> splat (i32 16))
  %four = call <16 x i32> @add_byte(<16 x i32> %three, <16 x i32> %left, <16 x i32> %right, <16 x i32> splat (i32 24))
  ret <16 x i32> %four
}

; Row m of the sums takes word k of the left tile's row m, times the right tile's row k.
define internal void @multiply(i8 %to, i8 %a, i8 %b, i1 %in_bytes) noinline {
entry:
  %sums = call ptr @tile(i8 %to)
  %left = call ptr @tile(i8 %a)
  %right = call ptr @tile(i8 %b)
  br label %word
word:
  %n = phi i64 [ 0, %entry ], [ %next, %added ]
  %m = and i64 %n, 15
  %k = lshr i64 %n, 4
  %sums.row = getelementptr <16 x i32>, ptr %sums, i64 %m
  %left.word = getelementptr [16 x i32], ptr %left, i64 %m, i64 %k
  %right.row = getelementptr <16 x i32>, ptr %right, i64 %k
  %old = load <16 x i32>, ptr %sums.row
  %first = load <1 x i32>, ptr %left.word
  %x = shufflevector <1 x i32> %first, <1 x i32> poison, <16 x i32> zeroinitializer
  %y = load <16 x i32>, ptr %right.row
  br i1 %in_bytes, label %bytes, label %pairs
bytes:
  %of.bytes = call <16 x i32> @add_bytes(<16 x i32> %old, <16 x i32> %x, <16 x i32> %y)
  br label %added
pairs:
  %of.pairs = call <16 x i32> @add_pairs(<16 x i32> %old, <16 x i32> %x, <16 x i32> %y)
  br label %added
added:
  %new = phi <16 x i32> [ %of.bytes, %bytes ], [ %of.pairs, %pairs ]
  store <16 x i32> %new, ptr %sums.row
  %next = add i64 %n, 1
  %is_done = icmp eq i64 %next, 256
  br i1 %is_done, label %done, label %word
done:
  ret void
}

define linkonce_odr i32 @tvm_attn_tdpbf16ps(i8 %sums, i8 %left, i8 %right) {
  call void @multiply(i8 %sums, i8 %left, i8 %right, i1 false)
  ret i32 0
}

define linkonce_odr i32 @tvm_attn_tdpbsud(i8 %sums, i8 %signed, i8 %unsigned) {
  call void @multiply(i8 %sums, i8 %signed, i8 %unsigned, i1 true)
  ret i32 0
}
