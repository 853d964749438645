"""Packs what a machine with only torch, Triton, transformers and pytest lacks, for `check_gpu.py`.

    .venv/bin/python tools/pack_offline.py [--python 3.12] [--machine x86_64]

Run it where Tokenlane is installed and there is a network. It takes the installed versions,
and the `fla` extra if that is among them.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import snapshot_download
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACK = Path(__file__).resolve().parents[1] / ".offline"
MODEL = "EleutherAI/pythia-14m"
MOST_BYTES = 60 << 20
# With what torch and transformers bring in every version that we support.
PRESENT = {
    "torch", "triton", "transformers", "pytest", "huggingface-hub", "jinja2", "numpy", "packaging",
    "pygments", "pyyaml", "regex", "safetensors", "tokenizers", "tqdm",
}  # fmt: skip
# Imported only for sounds, PDFs and SentencePiece's own files, which the checks do without.
UNUSED = {"av", "protobuf", "pypdf", "sentencepiece"}


def missing(python: str, machine: str) -> dict[str, str]:
    """The installed version of each package that Tokenlane needs there, directly or not."""
    target = {"python_version": python, "python_full_version": f"{python}.0"}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine}
    versions: dict[str, str] = {}
    unread, seen = [("tokenlane", "fla" if find_spec("fla") else "")], set()
    while unread:
        package, extra = unread.pop()
        for needed in map(Requirement, metadata.requires(package) or ()):
            name = canonicalize_name(needed.name)
            applies = not needed.marker or needed.marker.evaluate(target | {"extra": extra})
            if applies and name not in PRESENT | UNUSED:
                versions[name] = metadata.version(name)
                new = {(name, each) for each in ("", *needed.extras)} - seen
                unread += new
                seen |= new
    return versions


def download_wheels(python: str, machine: str, folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    pins = [f"{name}=={version}" for name, version in missing(python, machine).items()]
    subprocess.run([*command, f"--dest={folder}", *pins], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="3.12", help="the other machine's Python version")
    parser.add_argument("--machine", default="x86_64", help="its `uname -m`")
    arguments = parser.parse_args()
    shutil.rmtree(PACK, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheels, contents = Path(scratch, "wheels"), Path(scratch, "contents")
        download_wheels(arguments.python, arguments.machine, wheels)
        for wheel in wheels.iterdir():
            shutil.unpack_archive(wheel, contents / "site", "zip")
        # Processors and executors are found through entry points.
        (described := contents / "site/tokenlane.dist-info").mkdir()
        ours = metadata.distribution("tokenlane")
        (described / "entry_points.txt").write_text(ours.read_text("entry_points.txt"))
        (described / "METADATA").write_text(f"Name: tokenlane\nVersion: {ours.version}\n")
        files = ["*.json", "*.safetensors"]
        snapshot_download(MODEL, allow_patterns=files, local_dir=contents / "model")
        # As wheels and a plain model, they would not fit.
        archive = shutil.make_archive(PACK / f"python{arguments.python}", "xztar", contents)
    size = Path(archive).stat().st_size
    print(f"{archive}: {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
