# With this folder in CMAKE_PREFIX_PATH, `find_package(tvm_attn)` gives tvm_attn::tvm_attn.
if(NOT TARGET tvm_attn::tvm_attn)
  add_library(tvm_attn::tvm_attn SHARED IMPORTED)
  set_target_properties(tvm_attn::tvm_attn PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/tvm_attn.so"
    IMPORTED_SONAME tvm_attn.so
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()
