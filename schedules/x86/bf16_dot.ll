; vdpbf16ps on pairs held as 32-bit words: TVM cannot pass LLVM a vector of bfloat16.
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)

define linkonce_odr <16 x float> @tvm_attn_bf16_dot(<16 x float> %sums, <16 x i32> %left, <16 x i32> %right) {
  %left.pairs = bitcast <16 x i32> %left to <32 x bfloat>
  %right.pairs = bitcast <16 x i32> %right to <32 x bfloat>
  %result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sums, <32 x bfloat> %right.pairs, <32 x bfloat> %left.pairs)
  ret <16 x float> %result
}
