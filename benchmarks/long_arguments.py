"""Shows that parsing is linear: the cost of a 1 MB tool argument against a 100 kB one."""

import time

from tokenlane.commands.parse import replay
from tokenlane.pipeline import registry
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.detection import find_format
from tokenlane.processors.formats.tool_format import ToolFormat

LINE = 'if (a < b) { print("<p>é</p>\\n"); }\n'
PARAMETERS = {"type": "object", "properties": {"body": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS}}]
TOKEN_LENGTH = 4


def seconds(name: str, size: int) -> float:
    call = ToolCall(id="", name="write", arguments={"body": LINE * (size // len(LINE))})
    text = str(find_format(name, ToolFormat).layouts[0].write([call]))
    chunks = [text[at : at + TOKEN_LENGTH] for at in range(0, len(text), TOKEN_LENGTH)]
    start = time.process_time()
    result = replay({"output": chunks, "tool_format": name, "tools": TOOLS})
    assert len(result["tool_calls"][0]["arguments"]) >= size * 0.99
    return time.process_time() - start


def main() -> None:
    print("| Format | 100 kB, s | 1 MB, s | Ratio |\n|---|---|---|---|")
    for name in registry.installed(registry.FORMATS, distribution="tokenlane"):
        if "think" not in name:
            rounds = [(seconds(name, 10**5), seconds(name, 10**6)) for _ in range(2)]
            small, large = map(min, zip(*rounds, strict=True))
            print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
