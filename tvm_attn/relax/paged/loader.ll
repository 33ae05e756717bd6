; Loads `attention.c`'s library from the module's own bytes on first use, and calls it.
; `library.py` fills in the names after a dollar sign.

@${name}_code = linkonce_odr constant [$size x i8] c"$code"
@${name}_entry = linkonce_odr global ptr null
@${name}_soname = linkonce_odr constant [$name_size x i8] c"$name\00"
@tvm_attn_symbol = linkonce_odr constant [24 x i8] c"tvm_attn_attend_for_tvm\00"
@tvm_attn_path = linkonce_odr constant [24 x i8] c"/proc/thread-self/fd/%d\00"
@tvm_attn_error = linkonce_odr constant [13 x i8] c"RuntimeError\00"
@tvm_attn_failure = linkonce_odr constant [44 x i8] c"tvm-attn: cannot load the attention kernels\00"
@${name}_has_warned = linkonce_odr global i8 0
@tvm_attn_warning = linkonce_odr constant [$warning_size x i8] c"$warning\0A"

declare i32 @memfd_create(ptr, i32)
declare i64 @write(i32, ptr, i64)
declare i32 @sprintf(ptr, ptr, ...)
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

; Only a run knows whether a cache supports windows, so this warns once on standard error.
define linkonce_odr i32 @${name}_warn() {
start:
  %before = atomicrmw xchg ptr @${name}_has_warned, i8 1 monotonic
  %is_first = icmp eq i8 %before, 0
  br i1 %is_first, label %warn, label %end
warn:
  call i64 @write(i32 2, ptr @tvm_attn_warning, i64 $warning_size)
  br label %end
end:
  ret i32 0
}

define linkonce_odr i32 @${name}($parameters) {
start:
  %path = alloca [48 x i8]
  %known = load atomic ptr, ptr @${name}_entry acquire, align 8
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %look, label %call
look:  ; Another module may have loaded the same library. 6 is RTLD_NOW and RTLD_NOLOAD.
  %shared = call ptr @dlopen(ptr @${name}_soname, i32 6)
  %is_first = icmp eq ptr %shared, null
  br i1 %is_first, label %copy, label %find
copy:  ; The file stays open, because dlopen knows a library by its path. 1 is MFD_CLOEXEC.
  %file = call i32 @memfd_create(ptr @${name}_soname, i32 1)
  %written = call i64 @write(i32 %file, ptr @${name}_code, i64 $size)
  %is_whole = icmp eq i64 %written, $size
  br i1 %is_whole, label %open, label %fail
open:
  call i32 (ptr, ptr, ...) @sprintf(ptr %path, ptr @tvm_attn_path, i32 %file)
  %opened = call ptr @dlopen(ptr %path, i32 2)
  %is_bad = icmp eq ptr %opened, null
  br i1 %is_bad, label %fail, label %find
find:
  %library = phi ptr [%shared, %look], [%opened, %open]
  %found = call ptr @dlsym(ptr %library, ptr @tvm_attn_symbol)
  store atomic ptr %found, ptr @${name}_entry release, align 8
  br label %call
call:
  %entry = phi ptr [%known, %start], [%found, %find]
  %status = call i32 %entry($parameters)
  ret i32 %status
fail:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @tvm_attn_error, ptr @tvm_attn_failure)
  ret i32 -1
}
