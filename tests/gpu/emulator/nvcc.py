"""Stands in for nvcc: compiles generated CUDA for the host, as an image for `driver.cc`.

Each PTX instruction becomes a call of its model, with the operands that its text gives.
An instruction that has no model here is an error.
"""

import hashlib
import platform
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=fast"]
FLAGS += ["-mavx2", "-mfma", "-mf16c"] * (platform.machine() == "x86_64")
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
_TYPE = r"(?:f16|(bf16))"
# `{n}` is an operand, and `{flag}` whether the pattern's group matched.
_MODELS = {
    r"setp\.ne\.b32": "{0} = {1} != {2}",
    r"selp\.b32": "{0} = {3} ? {1} : {2}",
    r"ex2\.approx\.ftz\.f32": "{0} = {1} < -126 ? 0 : exp2f({1})",
    rf"cvt\.rn\.{_TYPE}x2\.f32": "{0} = emu_narrow({1}, {flag}) << 16 | emu_narrow({2}, {flag})",
    r"rcp\.approx\.ftz\.f32": "{0} = 1 / {1}",
    r"div\.full\.f32": "{0} = divide_roughly({1}, {2})",
    r"fma\.rn\.f32": "{0} = __builtin_fmaf({1}, {2}, {3})",
    r"mul\.rn\.f32": "volatile float product = {1} * {2}; {0} = product",
    r"shl\.b32": "{0} = {2} < 32 ? {1} << {2} : 0",
    r"prmt\.b32": "{0} = pick_bytes({1}, {2}, {3})",
    r"ld\.global\.v2\.b32": "load_words({0}, {1})",
    r"st\.global\.v[24]\.b32": "store_words({0}, {1})",
    r"ld\.shared\.v4\.b32": "load_words({0}, emu_shared_at({1}, 16))",
    r"st\.shared\.b8": "*emu_shared_at({0}, 1) = {1}",
    r"mma\.sync\.aligned\.m16n8k32\.row\.col\.s32\.u8\.(?:u8|(s8))\.s32": (
        "emu_mma_bytes({all}, 0, {flag})"
    ),
    r"mma\.sync\.aligned\.m16n8k32\.row\.col\.s32\.s8\.s8\.s32": "emu_mma_bytes({all}, 1, 1)",
    r"dp4a\.u32\.s32": "{0} = dot_bytes({1}, {2}) + {3}",
    r"ld\.global\.v4\.b32": "emu_load({0}, {1})",
    r"st\.shared\.v4\.b32": "emu_store_shared({0}, {1})",
    r"st\.global\.v4\.b32": "emu_store({0}, {1})",
    r"ld\.shared\.b32": "{0} = *emu_shared_word({1})",
    r"st\.shared\.b32": "*emu_shared_word({0}) = {1}",
    r"ld\.acquire\.gpu\.global\.s64": "{0} = emu_acquire({1})",
    r"st\.release\.gpu\.global\.s64": "emu_release({0}, {1})",
    r"ld\.relaxed\.gpu\.global\.s64": "{0} = *(const int64_t*){1}",
    r"griddepcontrol\.launch_dependents": "",
    r"griddepcontrol\.wait": "emu_wait_for_launch()",
    r"lop3\.b32": "{0} = emu_logic({1}, {2}, {3}, {4})",
    r"fma\.rn\.bf16x2": "{0} = emu_fma_pairs({1}, {2}, {3})",
    r"bar\.sync": "emu_barrier({0}, {1}, 0)",
    r"bar\.red\.or\.pred": "{0} = emu_barrier({1}, {2}, {3})",
    r"bar\.arrive": "emu_pass_barrier({0}, {1})",
    r"cp\.async\.cg\.shared\.global": "emu_copy({0}, {1}, {2}, {3})",
    r"(?:cp\.async|(wgmma))\.commit_group(?:\.sync\.aligned)?": "emu_commit({flag})",
    r"(?:cp\.async|(wgmma))\.wait_group(?:\.sync\.aligned)?": "emu_wait({flag}, {0})",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": "emu_ldmatrix({0}, {1}, {flag})",
    rf"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.{_TYPE}\.b?f16\.f32": "emu_mma({all}, {flag})",
    rf"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.{_TYPE}\.b?f16": "wgmma({flag}, {all})",
    r"mbarrier\.init\.shared\.b64": "emu_barrier_init({0}, {1})",
    r"mbarrier\.arrive\.shared\.b64": "emu_arrive({1}, 0)",
    r"mbarrier\.arrive\.expect_tx\.shared\.b64": "emu_arrive({1}, {2})",
    r"mbarrier\.try_wait\.parity\.shared\.b64": "{0} = emu_try_wait({1}, {2})",
    r"cp\.async\.bulk\.tensor\.4d\.shared::cluster\.global\.mbarrier::complete_tx::bytes": (
        "emu_tma({all})"
    ),
    r"cp\.async\.bulk\.shared::cluster\.global\.mbarrier::complete_tx::bytes": (
        "emu_bulk_copy({all})"
    ),
    r"wgmma\.fence\.sync\.aligned|setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32": "__syncwarp()",
    r"fence\.proxy\.async\.shared::cta": "",
}


def _instruction(text):
    opcode, _, rest = text.partition(" ")
    if opcode == ".reg":
        return f"bool {rest.split()[-1]};"
    operands = [x.strip() for x in re.findall(r"\s*\{[^}]*\}|[^,\[\]]+", rest) if x.strip()]
    groups = ""
    for n, operand in enumerate(operands):
        if operand.startswith("{"):
            groups += f"void* group{n}[] = {re.sub(r'([A-Za-z_]+[0-9]*)', _address, operand)}; "
            operands[n] = f"group{n}"
    for pattern, model in _MODELS.items():
        if match := re.fullmatch(pattern, opcode):
            call = model.format(*operands, flag=int(any(match.groups())), all=", ".join(operands))
            return f"{{ {groups}{call}; }}"
    raise SystemExit(f"the emulator has no model of {opcode}")


def _address(name):
    return f"&{name[0]}"


def _assembly(match):
    names = re.findall(r'"[=+]?[a-z]"\((\w+)\)', match[2])
    text = (
        re.sub(r"%(\d+)", lambda x: names[int(x[1])], match[1])
        .removeprefix("{ ")
        .removesuffix(" }")
    )
    return " ".join(_instruction(x.strip()) for x in text.split(";") if x.strip())


def translate(source):
    source = source[source.index("#endif", source.index("#define ushort")) + len("#endif") :]
    source = re.sub(r'asm volatile\("([^"]*)"(.*?)\);(?=\s*\})', _assembly, source)
    source = re.sub(r"extern __shared__ \S+ uchar (\w+)\[\];", r"uchar* \1 = emu_shared;", source)
    kernels = sorted(set(re.findall(r"__launch_bounds__\((\d+)[^)]*\) (\w+)\(", source)))
    entries = (f"EMU_KERNEL({name}, {threads})\n" for threads, name in kernels)
    return '#include "device.h"\n' + source + "".join(entries)


def version():
    sources = (HERE / name for name in ("nvcc.py", "device.h", "models.h"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def main(arguments):
    if arguments == ["--version"]:
        print("the emulator's nvcc", version())
        return 0
    source, _, image = arguments[-3:]
    command = ["g++", *FLAGS, "-O1", *_CHECKS, f"-I{HERE}", "-x", "c++", "-", "-o", image]
    return subprocess.run(command, input=translate(Path(source).read_text()), text=True).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
