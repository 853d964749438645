"""How much sooner a second turn about a picture starts than the first.

    python benchmarks/follow_up.py http://127.0.0.1:8000

The server must hold one vision model.
"""

import base64
import io
import os
import sys
import time
from typing import Any

import httpx
from PIL import Image


def first_token(url: str, messages: list[Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    reply = httpx.post(
        f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 1}, timeout=600
    )
    return time.perf_counter() - start, reply.raise_for_status().json()["choices"][0]["message"]


def main(url: str) -> None:
    for detail in ("low", "auto"):
        Image.frombytes("RGB", (640, 480), os.urandom(640 * 480 * 3)).save(
            file := io.BytesIO(), "JPEG"
        )
        picture = {
            "url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}",
            "detail": detail,
        }
        content = [
            {"type": "image_url", "image_url": picture},
            {"type": "text", "text": "What is it?"},
        ]
        messages = [{"role": "user", "content": content}]
        first, answer = first_token(url, messages)
        second, _ = first_token(
            url, [*messages, answer, {"role": "user", "content": "Are you sure?"}]
        )
        print(f"detail {detail}: {first:.2f} s, then {second:.2f} s: {first / second:.0f}× sooner")


if __name__ == "__main__":
    main(*sys.argv[1:])
