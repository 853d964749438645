import pytest
from response_cache import ResponseCache

from tokenlane import ServerError
from tokenlane.testing import Harness

GREEDY = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


def test_a_repeated_request_costs_nothing():
    with Harness(middleware=[ResponseCache]) as harness:
        assert harness.chat(GREEDY, "First.").text == "First."
        again = harness.chat(GREEDY, "Second.")
    assert (again.text, again.prompts, again.usage.completion_tokens) == ("First.", [], 0)


def test_other_callers_other_requests_and_sampled_replies_miss():
    with Harness(middleware=[ResponseCache]) as harness:
        harness.chat(GREEDY, "First.", caller="ana")
        assert harness.chat(GREEDY, "Second.", caller="bo").text == "Second."
        assert harness.chat(GREEDY | {"stop": "."}, "Third.", caller="ana").text == "Third"
        assert [harness.chat("Hi", reply).text for reply in "ab"] == ["a", "b"]


def test_a_failure_is_not_kept():
    with Harness(middleware=[ResponseCache]) as harness:
        with pytest.raises(ServerError):
            harness.chat(GREEDY, ServerError("Down."))
        assert harness.chat(GREEDY, "Up.").text == "Up."
