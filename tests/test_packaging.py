"""The project as others install it. The dependencies are borrowed from this environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv

import pytest

from support.conversations import user
from support.models import SMOL
from support.native import BUILDS
from support.paths import ROOT
from support.servers import launched
from tokenlane.engine.backends.cpu.kernels import binding

LEFT_OUT = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=LEFT_OUT)


def install_and_chat(requirement, folder, **environment):
    """Returns the server's log."""
    venv.create(folder / "env")
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    python = folder / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, env=os.environ | environment)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(folder / "checkout")
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {
        "tokenlane",
        "borrowed.pth",
    }
    named = ("--chat-template", "chatml")  # Those templates are package data.
    with launched(folder, SMOL, *named, command=[folder / "env/bin/tokenlane"]) as server:
        messages = [user("What is the capital of France?")]
        reply = server.client.chat.completions.create(model=SMOL, messages=messages, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    return server.log


def test_the_sdist_holds_all_that_the_kernels_are_built_from(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path / "dist", checkout)
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        packed = {name.rpartition("/")[2] for name in sdist.getnames()}
    sources = {path.name for path in (ROOT / "engine").rglob("*.[ch]")}
    assert sources and sources <= packed


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(checkout, tmp_path):
    compiler = tmp_path / "cc"  # Optimizing the kernels fully would take half a minute.
    compiler.write_text(f'#!/bin/sh\nexec {sysconfig.get_config_var("CC")} "$@" -Og\n')
    compiler.chmod(0o755)
    build = (sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    run(*build, env=os.environ | {"CC": str(compiler)})
    log = install_and_chat(next(tmp_path.glob("dist/*.whl")), tmp_path)
    assert (f"native {binding.BUILDS[BUILDS[0]]} kernels" if BUILDS else "back to torch") in log


@pytest.mark.slow
def test_a_git_url_with_no_compiler(checkout, tmp_path):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *command, cwd=checkout)
    assert "falling back to torch" in install_and_chat(
        f"git+file://{checkout}", tmp_path, CC="false"
    )


def test_make_run_installs_only_what_serving_needs(checkout):
    plan = subprocess.check_output(["make", "-n", "run"], cwd=checkout, text=True)
    (install,) = [line for line in plan.splitlines() if "pip install" in line]
    assert install.endswith("-c constraints.txt -e .")


def test_an_old_python_gets_one_line(checkout):
    (checkout / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 2)")
    done = subprocess.run(
        ["make", "-s", "run", f"PYTHON={sys.executable}"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert re.match(r"Tokenlane needs Python 3.11 or later, and \S+ is 3.9. ", done.stderr)
    assert not (checkout / ".venv").exists()


def test_a_checkout_without_symlinks_does_not_build(checkout):
    (link := checkout / "src/tokenlane/engine").unlink()
    link.write_text("../../engine")
    done = subprocess.run(
        [sys.executable, "-m", "build", "--sdist", checkout], capture_output=True, text=True
    )
    assert done.returncode
    assert "core.symlinks" in done.stdout + done.stderr
