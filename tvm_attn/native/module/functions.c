// The table of the functions, and their form in the C API.

#define BAND "causal window_left window_right "
#define SCORES "scale softcap sinks "
#define DROPOUT "dropout_p seed "
#define SCALES "k_scale v_scale "
#define WORKERS "threads stream"

static const Function ATTENTION = {
    "attention", "q k v out", "mask " BAND "align " SCORES DROPOUT "layout lse quantize " WORKERS,
    attention};
static const Function VARLEN_ATTENTION = {
    "varlen_attention", "q k v cu_seqlens_q cu_seqlens_k out",
    BAND "align " SCORES DROPOUT "lse " WORKERS, attention};
static const Function ATTENTION_BACKWARD = {
    "attention_backward", "dout q k v out lse dq dk dv",
    "mask " BAND "align " SCORES DROPOUT "layout dlse " WORKERS, attention_backward};
static const Function QUANTIZED_ATTENTION = {
    "quantized_attention", "q k v out",
    "q_scale q_zero_point k_scale k_zero_point v_scale v_zero_point p_scale p_zero_point out_scale "
    "out_zero_point mask causal align scale layout " WORKERS, quantized_attention};
static const Function DECODE = {
    "decode", "q k_cache v_cache lengths out",
    "page_table beam_table mask " BAND SCORES SCALES "partition_size lse " WORKERS, attend_to_cache};
static const Function PAGED_ATTENTION = {
    "paged_attention", "q k_cache v_cache cu_seqlens_q lengths page_table? out",
    "tree_mask " BAND SCORES SCALES "lse " WORKERS, attend_to_cache};
static const Function WRITE_CACHE = {
    "write_cache", "k v? k_cache v_cache?",
    "starts counts cu_seqlens page_table slots window_left layout " SCALES WORKERS, write_cache};

#define CALL(function, ...) \
  attempt(run_function, &(Arguments){&function, (const DLTensor *[]){__VA_ARGS__}, options, count})

const char *tvm_attn_last_error(void) { return message; }

tvm_attn_status tvm_attn_attention(
    const DLTensor *q, const DLTensor *k, const DLTensor *v, const DLTensor *out,
    const tvm_attn_option *options, size_t count) {
  return CALL(ATTENTION, q, k, v, out);
}

tvm_attn_status tvm_attn_varlen_attention(
    const DLTensor *q, const DLTensor *k, const DLTensor *v, const DLTensor *cu_seqlens_q,
    const DLTensor *cu_seqlens_k, const DLTensor *out,
    const tvm_attn_option *options, size_t count) {
  return CALL(VARLEN_ATTENTION, q, k, v, cu_seqlens_q, cu_seqlens_k, out);
}

tvm_attn_status tvm_attn_attention_backward(
    const DLTensor *dout, const DLTensor *q, const DLTensor *k, const DLTensor *v,
    const DLTensor *out, const DLTensor *lse, const DLTensor *dq, const DLTensor *dk,
    const DLTensor *dv, const tvm_attn_option *options, size_t count) {
  return CALL(ATTENTION_BACKWARD, dout, q, k, v, out, lse, dq, dk, dv);
}

tvm_attn_status tvm_attn_quantized_attention(
    const DLTensor *q, const DLTensor *k, const DLTensor *v, const DLTensor *out,
    const tvm_attn_option *options, size_t count) {
  return CALL(QUANTIZED_ATTENTION, q, k, v, out);
}

tvm_attn_status tvm_attn_decode(
    const DLTensor *q, const DLTensor *k_cache, const DLTensor *v_cache, const DLTensor *lengths,
    const DLTensor *out, const tvm_attn_option *options, size_t count) {
  return CALL(DECODE, q, k_cache, v_cache, lengths, out);
}

tvm_attn_status tvm_attn_paged_attention(
    const DLTensor *q, const DLTensor *k_cache, const DLTensor *v_cache,
    const DLTensor *cu_seqlens_q, const DLTensor *lengths, const DLTensor *page_table,
    const DLTensor *out, const tvm_attn_option *options, size_t count) {
  return CALL(PAGED_ATTENTION, q, k_cache, v_cache, cu_seqlens_q, lengths, page_table, out);
}

tvm_attn_status tvm_attn_write_cache(
    const DLTensor *k, const DLTensor *v, const DLTensor *k_cache, const DLTensor *v_cache,
    const tvm_attn_option *options, size_t count) {
  return CALL(WRITE_CACHE, k, v, k_cache, v_cache);
}
