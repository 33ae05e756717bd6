; Palette 1, with eight tiles of 16 rows of 64 bytes.
@tiles.layout = internal constant <{ [16 x i8], <16 x i16>, <16 x i8> }> <{
  [16 x i8] c"\01\00\00\00\00\00\00\00\00\00\00\00\00\00\00\00",
  <16 x i16> <i16 64, i16 64, i16 64, i16 64, i16 64, i16 64, i16 64, i16 64, i16 0, i16 0, i16 0, i16 0, i16 0, i16 0, i16 0, i16 0>,
  <16 x i8> <i8 16, i8 16, i8 16, i8 16, i8 16, i8 16, i8 16, i8 16, i8 0, i8 0, i8 0, i8 0, i8 0, i8 0, i8 0, i8 0>
}>, align 64

declare void @llvm.x86.ldtilecfg(ptr)
declare void @llvm.x86.sttilecfg(ptr)
declare void @llvm.x86.tilerelease()

; `%callers` has room for a layout.
define linkonce_odr i32 @tvm_attn_tiles_begin(ptr %callers) {
  call void @llvm.x86.sttilecfg(ptr %callers)
  call void @llvm.x86.ldtilecfg(ptr @tiles.layout)
  ret i32 0
}

; A thread that had no layout has palette 0. Its tiles are released, so the OS need not save them.
define linkonce_odr i32 @tvm_attn_tiles_end(ptr %callers) {
  %palette = load i8, ptr %callers
  %had_none = icmp eq i8 %palette, 0
  br i1 %had_none, label %release, label %restore
release:
  call void @llvm.x86.tilerelease()
  ret i32 0
restore:
  call void @llvm.x86.ldtilecfg(ptr %callers)
  ret i32 0
}

; arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), until it has succeeded once.
@tiles.permitted = internal global i32 0
declare i64 @syscall(i64, ...)

define linkonce_odr i32 @tvm_attn_tiles_permitted() {
  %known = load atomic i32, ptr @tiles.permitted acquire, align 4
  %is_known = icmp eq i32 %known, 1
  br i1 %is_known, label %done, label %ask
ask:
  %error = call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
  %is_granted = icmp eq i64 %error, 0
  %granted = zext i1 %is_granted to i32
  store atomic i32 %granted, ptr @tiles.permitted release, align 4
  ret i32 %granted
done:
  ret i32 1
}
