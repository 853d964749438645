"""Programmatic dependent launch: on Hopper a kernel can start while the one before it ends.

A decoding step is hundreds of kernels of a few microseconds, so the gaps between them count.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import driver


def architecture() -> int:
    """Such as 90 for Hopper. 0 under the interpreter."""
    return 0 if triton.knobs.runtime.interpret else int(driver.active.get_current_target().arch)


def early_launch() -> dict[str, bool]:
    """Options for a kernel that calls `wait_for_inputs` before it touches memory or returns."""
    return dict.fromkeys(("EARLY", "launch_pdl"), architecture() >= 90)


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    if EARLY:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
