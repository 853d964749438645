"""The parts of the build that pyproject.toml cannot express."""

import platform
from pathlib import Path

from setuptools import Extension, setup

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


libraries = [kernels("_portable")]
if platform.machine() == "x86_64":
    libraries.append(kernels("_avx2", "-DTOKENLANE_AVX2", "-mavx2", "-mfma", "-mf16c"))
setup(ext_modules=libraries)
