"""The part of NVIDIA's driver API that the project uses, declared once for C and for Python.

`header.cuda_driver` turns it into C declarations, and `runtime/driver.py` into ctypes functions.
Neither needs the toolkit's headers, and the runtime needs no compiler.
"""

from __future__ import annotations

import enum

LIBRARY = "libcuda.so.1"

# The parameters of each function, which returns 0 or an error. A handle is a `void *`, and an
# address on the device is a `uint64_t`.
FUNCTIONS = {
    "cuInit": "unsigned",
    "cuDriverGetVersion": "int *",
    "cuGetErrorString": "int, const char **",
    "cuDeviceGetCount": "int *",
    "cuDeviceGet": "int *, int",
    "cuDeviceGetName": "char *, int, int",
    "cuDeviceGetAttribute": "int *, int, int",
    "cuDevicePrimaryCtxRetain": "void **, int",
    "cuCtxPushCurrent_v2": "void *",
    "cuCtxPopCurrent_v2": "void **",
    "cuCtxSynchronize": "void",
    "cuStreamIsCapturing": "void *, int *",
    "cuStreamSynchronize": "void *",
    "cuMemHostAlloc": "void **, size_t, unsigned",
    "cuMemHostGetDevicePointer_v2": "uint64_t *, void *, unsigned",
    "cuMemPoolCreate": "void **, const void *",
    "cuMemPoolSetAttribute": "void *, int, void *",
    "cuMemAllocFromPoolAsync": "uint64_t *, size_t, void *, void *",
    "cuMemFreeAsync": "uint64_t, void *",
    "cuMemsetD8Async": "uint64_t, uint8_t, size_t, void *",
    "cuMemcpyDtoHAsync_v2": "void *, uint64_t, size_t, void *",
    "cuMemcpyHtoDAsync_v2": "uint64_t, const void *, size_t, void *",
    "cuModuleLoadData": "void **, const void *",
    "cuModuleGetFunction": "void **, void *, const char *",
    "cuFuncSetAttribute": "void *, int, int",
    "cuLaunchKernelEx": "const void *, void *, void **, void **",
    "cuTensorMapEncodeTiled": (
        "void *, int, unsigned, void *, const uint64_t *, const uint64_t *, const uint32_t *, "
        "const uint32_t *, int, int, int, int"
    ),
}


class Cu(enum.IntEnum):
    """The driver's constants. In C each has the prefix `CU_`."""

    ERROR_INVALID_VALUE = 1
    ERROR_OUT_OF_MEMORY = 2
    ERROR_STUB_LIBRARY = 34
    ERROR_INVALID_DEVICE = 101
    ERROR_INVALID_IMAGE = 200
    ERROR_NO_BINARY_FOR_GPU = 209
    ERROR_UNSUPPORTED_PTX_VERSION = 222
    ERROR_MISALIGNED_ADDRESS = 716
    DEVICE_MULTIPROCESSOR_COUNT = 16
    DEVICE_COMPUTE_CAPABILITY_MAJOR = 75
    FUNC_MAX_DYNAMIC_SHARED_BYTES = 8
    LAUNCH_COOPERATIVE = 2
    LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION = 6
    HOST_ALLOC_PORTABLE = 1
    HOST_ALLOC_DEVICE_MAP = 2
    ALLOCATION_PINNED = 1
    HANDLE_TYPE_NONE = 0
    LOCATION_DEVICE = 1
    POOL_RELEASE_THRESHOLD = 4
    TENSOR_MAP_UINT16 = 1
    TENSOR_MAP_SWIZZLE_128B = 3
    TENSOR_MAP_L2_PROMOTION_128B = 2


# What an error adds if the driver cannot load a kernel.
OLD_DRIVER = (
    "a kernel needs a driver at least as new as the nvcc that built it, and a target that this GPU "
    "runs; update the driver, or build it with an older nvcc"
)
LOADING_ERRORS = (
    Cu.ERROR_INVALID_IMAGE,
    Cu.ERROR_NO_BINARY_FOR_GPU,
    Cu.ERROR_UNSUPPORTED_PTX_VERSION,
)
# The size of `CUmemPoolProps`, in 32-bit words. All but its first four are 0.
POOL_PROPERTY_WORDS = 22
# The default pool gives all its memory back whenever something waits. Ours keeps this much.
POOL_KEPT_BYTES = 256 << 20
