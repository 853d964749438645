"""What the grammar targets share: a constraint as the engine would follow it, a byte at a time."""

import json
import random
from types import SimpleNamespace

from fuzz.choices import Fault
from support.walks import Walker
from tokenlane.engine.grammar.compilation.lowering import Refused
from tokenlane.pipeline.constraint import Constraint
from tokenlane.processors.constraints.validation import SchemaFault

REFUSALS = (SchemaFault, Refused)  # Each reaches the client as a 400.


def walker(grammar: dict) -> Walker:
    constraint = Constraint(grammars=(json.dumps(grammar).encode(),), param="")
    return Walker(SimpleNamespace(constraint=constraint))


def samples(source: Walker, count: int) -> list[str]:
    """Texts that it allows. Those with ill-formed UTF-8 are left out."""
    try:
        texts = [source.walk(random.Random(seed)) for seed in range(count)]
    except AssertionError as error:
        raise Fault("a dead end", str(error)) from None
    return [text for text in texts if text is not None and "\ufffd" not in text]
