"""Times one decoding step in ONNX Runtime, with stock attention and with these kernels.

The model is a folder from onnxruntime-genai's builder, in float32 or int4:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \
        -o smollm2 -p int4 -e cpu
    python examples/onnxruntime_decoding.py smollm2
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime

import tvm_attn.onnx

SECONDS = 5  # for each length
PROMPT = np.arange(1000, 1064)[None]


def bound(
    session: onnxruntime.InferenceSession, caches: dict[str, onnxruntime.OrtValue]
) -> onnxruntime.IOBinding:
    """Binds each past input and its present output to one buffer, so a step appends in place."""
    binding = session.io_binding()
    binding.bind_output("logits")
    for name, cache in caches.items():
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)
    return binding


def fill(session: onnxruntime.InferenceSession, caches: dict[str, onnxruntime.OrtValue]) -> None:
    """Repeats a short prompt's keys and values. Random ones would amplify rounding errors."""
    binding = bound(session, caches)
    binding.bind_cpu_input("input_ids", PROMPT)
    binding.bind_cpu_input("attention_mask", np.ones_like(PROMPT))
    session.run_with_iobinding(binding)
    for cache in caches.values():
        slots = np.arange(cache.shape()[2]) % PROMPT.size
        cache.update_inplace(cache.numpy().take(slots, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 8000])
    arguments = parser.parse_args()
    decoder = json.loads((arguments.folder / "genai_config.json").read_text())["model"]["decoder"]
    options = onnxruntime.SessionOptions()
    # The sessions take turns, so an idle one must not keep the cores busy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = arguments.folder / decoder["filename"]
    # Where a session's weights happen to lie changes its speed a little, so there are two of each.
    starts = {"stock": onnxruntime.InferenceSession, "tvm-attn": tvm_attn.onnx.session}
    sessions = [(name, starts[name](path, options)) for name in (*starts, *reversed(starts))]

    capacity = max(*arguments.tokens, PROMPT.size)
    shape = 1, decoder["num_key_value_heads"], capacity, decoder["head_size"]
    names = [x.name for x in sessions[0][1].get_inputs() if x.name.startswith("past_key_values")]
    caches = {x: onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, "f4")) for x in names}
    fill(sessions[0][1], caches)
    runs = [(name, session, bound(session, caches)) for name, session in sessions]
    for tokens in arguments.tokens:
        for _, _, binding in runs:
            binding.bind_cpu_input("input_ids", np.array([[100]]))
            binding.bind_cpu_input("attention_mask", np.ones((1, tokens), "int64"))
        times: dict[str, list[float]] = {name: [] for name in starts}
        end = time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            for name, session, binding in runs:
                start = time.perf_counter()
                session.run_with_iobinding(binding)
                times[name].append(1000 * (time.perf_counter() - start))
        stock, ours = map(statistics.median, times.values())
        print(f"{tokens} tokens: stock {stock:.2f} ms, tvm-attn {ours:.2f} ms, {stock / ours:.2f}")
        expected, logits = (binding.copy_outputs_to_cpu()[0] for _, _, binding in runs[:2])
        difference = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        print(f"  The logits differ from stock's by {difference:.1e} of their norm.")


if __name__ == "__main__":
    main()
