"""A schema that applies itself to the same value for ever."""

import pytest

from tokenlane.processors.constraints.validation import Validator


@pytest.mark.parametrize("frames", range(12))
def test_it_is_a_fault_wherever_the_stack_runs_out(frames):
    branches = [{"patternProperties": {"a": {}}}, {"maxItems": 1, "type": "object"}, {"$ref": "#"}]
    validator = Validator({"oneOf": branches})

    def deeper(left):
        return deeper(left - 1) if left else validator.fault_in(1)

    assert "could not be checked" in deeper(frames)
