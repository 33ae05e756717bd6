; What vdpbf16ps computes, for CPUs that lack it: the odd product is added first, and denormal
; operands and sums count as zero.
define internal <16 x float> @flushed(<16 x i32> %bits) {
  %exponent = and <16 x i32> %bits, splat (i32 2139095040)
  %tiny = icmp eq <16 x i32> %exponent, zeroinitializer
  %kept = select <16 x i1> %tiny, <16 x i32> zeroinitializer, <16 x i32> %bits
  %value = bitcast <16 x i32> %kept to <16 x float>
  ret <16 x float> %value
}

define internal <16 x float> @add_upper_halves(<16 x float> %sums, <16 x i32> %left, <16 x i32> %right) {
  %left.bits = and <16 x i32> %left, splat (i32 -65536)
  %right.bits = and <16 x i32> %right, splat (i32 -65536)
  %left.value = call <16 x float> @flushed(<16 x i32> %left.bits)
  %right.value = call <16 x float> @flushed(<16 x i32> %right.bits)
  %sum = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %left.value, <16 x float> %right.value, <16 x float> %sums)
  %sum.bits = bitcast <16 x float> %sum to <16 x i32>
  %result = call <16 x float> @flushed(<16 x i32> %sum.bits)
  ret <16 x float> %result
}

define linkonce_odr <16 x float> @tvm_attn_bf16_dot(<16 x float> %sums, <16 x i32> %left, <16 x i32> %right) {
  %with.odd = call <16 x float> @add_upper_halves(<16 x float> %sums, <16 x i32> %left, <16 x i32> %right)
  %left.even = shl <16 x i32> %left, splat (i32 16)
  %right.even = shl <16 x i32> %right, splat (i32 16)
  %result = call <16 x float> @add_upper_halves(<16 x float> %with.odd, <16 x i32> %left.even, <16 x i32> %right.even)
  ret <16 x float> %result
}
