"""The vLLM plugin. vLLM calls `register` in each of its processes, wherever both are installed."""

from __future__ import annotations

import logging
import os

# The back end relies on vLLM's internals, which change from one release to the next.
SUPPORTED_RELEASE = "0.32"
BACKEND = "tvm_attn.vllm.backend.Backend"

logger = logging.getLogger("vllm.tvm_attn")  # vLLM's log shows only the loggers below its own.


def register() -> None:
    """Replace vLLM's CPU attention back end, if `TVM_ATTN_VLLM` is 1."""
    if os.environ.get("TVM_ATTN_VLLM") != "1":
        return
    if reason := _reason_to_stay_off():
        logger.warning("tvm-attn leaves all attention to vLLM: %s.", reason)
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # The CPU platform ignores a back end of any other name.
    register_backend(AttentionBackendEnum.CPU_ATTN, BACKEND)
    logger.info(
        "tvm-attn replaces the CPU_ATTN back end. MLA layers and the encoders of images and audio "
        "do not use that back end, and stay with vLLM."
    )


def _reason_to_stay_off() -> str | None:
    import vllm
    from vllm.platforms import CpuArchEnum, current_platform

    if vllm.__version__.split(".")[:2] != SUPPORTED_RELEASE.split("."):
        return f"this is vLLM {vllm.__version__}, and the plugin needs {SUPPORTED_RELEASE}"
    if not current_platform.is_cpu() or current_platform.get_cpu_architecture() != CpuArchEnum.X86:
        return "the plugin serves vLLM on x86 CPUs only"
    return None
