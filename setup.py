"""The parts of the build that pyproject.toml cannot express."""

from pathlib import Path

from setuptools import Extension, setup

PACKAGE = Path("src/tokenlane")
KERNELS = PACKAGE / "engine/kernels"

for folder in ("pipeline", "processors", "engine", "apis"):
    if not (PACKAGE / folder / "__init__.py").is_file():
        raise SystemExit(
            f"{PACKAGE / folder} must be a symlink to ../../{folder}, but this checkout has no "
            "symlinks. Clone it again with `git clone -c core.symlinks=true`."
        )

setup(
    ext_modules=[
        # A plain shared library, called through ctypes, so it needs no Python headers.
        Extension(
            "tokenlane.engine.kernels._native",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=["-O3", "-std=gnu11", "-fopenmp", "-Wall", "-Wextra"],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,  # Without a compiler the engine falls back to torch.
        )
    ]
)
