"""The parts of the build that pyproject.toml cannot express."""

import os
import platform
from copy import copy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("src/tokenlane")
KERNELS = PACKAGE / "engine/backends/cpu/kernels"

for folder in ("pipeline", "processors", "engine", "apis"):
    if not (PACKAGE / folder / "__init__.py").is_file():
        raise SystemExit(
            f"{PACKAGE / folder} must be a symlink to ../../{folder}, but this checkout has no "
            "symlinks. Clone it again with `git clone -c core.symlinks=true`."
        )


def kernels(name: str, *flags: str) -> Extension:
    """A plain shared library, called through ctypes, so it needs no Python headers."""
    common = ["-O2", "-g0", "-fno-wrapv", "-std=gnu11", "-fopenmp", "-Wall", "-Wextra"]
    return Extension(
        f"tokenlane.engine.backends.cpu.kernels.{name}",
        sources=sorted(map(str, KERNELS.glob("*.c"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=[*common, *flags],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,  # Without a compiler the engine falls back to torch.
    )


class ParallelBuild(build_ext):
    """Each build gets a folder for its object files, since all have the same sources."""

    def build_extension(self, extension: Extension) -> None:
        own = copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


AVX2 = ("-mavx2", "-mfma", "-mf16c")
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
X86 = {
    "avx2": AVX2,
    "avx2_vnni": (*AVX2, "-mavxvnni"),
    "avx512": AVX512,
    "avx512_vnni": (*AVX512, "-mavx512vnni"),
    "avx512_bf16": (*AVX512, "-mavx512vnni", "-mavx512bf16"),
    "amx_bf16": (*AVX512, "-mavx512vnni", "-mavx512bf16", "-mamx-tile", "-mamx-int8", "-mamx-bf16"),
}
ARM = {"arm_dot": ("-march=armv8.2-a+dotprod",)}
BUILDS = {"portable": ()} | {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(
    platform.machine(), {}
)

setup(
    ext_modules=[kernels(f"_{name}", *flags) for name, flags in BUILDS.items()],
    cmdclass={"build_ext": ParallelBuild},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
