"""A JSON string in fragments, against the standard library's reading of the whole."""

import json
import random

import pytest

from tokenlane.pipeline.json_strings import read_characters


@pytest.mark.parametrize("ascii_only", [True, False])
def test_any_cut_gives_the_same_characters(ascii_only):
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices('a"\\/\n\x01é帆😀u', k=8))
        written = json.dumps(text, ensure_ascii=ascii_only)[1:]
        for cut in range(len(written)):
            first, held = read_characters(written[:cut])
            second, rest = read_characters(held + written[cut:])
            assert (first + second, rest) == (text, '"')
