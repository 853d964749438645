"""Measures the machine's memory bandwidth and peak arithmetic, which bound every other figure."""

import json
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNELS = HERE.parent / "engine/backends/cpu/kernels"


def measure_limits() -> str:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        flags = ["-O2", "-march=native", "-fopenmp", f"-I{KERNELS}"]
        subprocess.run(["cc", *flags, HERE / "limits.c", "-o", program, "-lm"], check=True)
        rates = json.loads(subprocess.check_output([program]))
    return "; ".join(f"{name}: {rate}" for name, rate in rates.items())


if __name__ == "__main__":
    print(measure_limits())
