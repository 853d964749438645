"""nginx on loopback, with the example configuration."""

import shutil
import subprocess
from contextlib import closing, contextmanager, suppress

import httpx

from support.paths import ROOT
from support.servers import Server, free_port, missing, wait_for

_EXAMPLE = ROOT / "configs/nginx.conf"


@contextmanager
def nginx(folder, ports):
    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return balancer.http.get("/health")

    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        missing("nginx")
    address = f"127.0.0.1:{free_port()}"
    site = _EXAMPLE.read_text().replace("listen 8080", f"listen {address}")
    for number, port in enumerate(ports, 1):
        # Without the default ten seconds of banishment, which tests would have to sit out.
        site = site.replace(f"replica{number}:8000", f"127.0.0.1:{port} max_fails=0")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {paths}\n{site}}}"
    )
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"])
    try:
        with closing(Server(f"http://{address}")) as balancer:
            wait_for(answers)
            yield balancer
    finally:
        process.terminate()
        process.wait()
