"""Chains: what they refuse to be built from, and how events pass through them."""

import pytest

from tokenlane import (
    ConfigError,
    Finished,
    InputProcessor,
    InputStage,
    OutputStream,
    RequestError,
    ServerError,
    Text,
)
from tokenlane.pipeline.chain import InputChain, StepSpec
from tokenlane.pipeline.output_chain import OpenChain, OutputChain
from tokenlane.pipeline.plugin_stream import PluginStream
from tokenlane.pipeline.request import Completion, InputRequest, OutputOptions


def specs(*steps):
    return [StepSpec(step, {}) for step in steps]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["tokenize", "raw_prompt"], "`raw_prompt` must come before `tokenize`"),
        (["raw_prompt"], "needs one tokenize step.*has 0"),
        (["raw_prompt", "raw_prompt", "tokenize"], "needs one render step.*has 2"),
        (["chat_template", "tokenize"], "cannot be used in a completion chain"),
    ],
)
def test_a_chain_that_cannot_work_is_refused(smol, steps, message):
    with pytest.raises(ConfigError, match=message):
        InputChain("completion", specs(*steps), smol)


def test_counting_runs_the_later_steps_on_a_copy(smol):
    class Count(InputProcessor):
        def process(self, request):
            request.state["seen"] = self.count_tokens(request), request.token_ids

    class Twice(InputProcessor):
        stage = InputStage.TOKENS

        def process(self, request):
            request.token_ids = request.token_ids * 2

    request = InputRequest(payload=Completion(prompt=[5, 6, 7]))
    InputChain("completion", specs(Count, "raw_prompt", "tokenize", Twice), smol).run(request)
    assert (request.state["seen"], len(request.token_ids)) == ((6, None), 6)
    assert [x.processor for x in request.timings] == ["Count", "raw_prompt", "tokenize", "Twice"]


def test_a_field_that_no_output_step_honours_is_refused(smol):
    request = InputRequest(payload=Completion(prompt="a"), output=OutputOptions(stop=["x"]))
    with pytest.raises(RequestError, match="`stop` cannot be honoured"):
        OutputChain(specs("detokenize"), smol).open(request)


class Holding(OutputStream):
    def __init__(self):
        self.held = ""

    def feed(self, event):
        self.held += event.text
        return []

    def flush(self, reason):
        return [Text(f"{self.held}:{reason}")]


class Answering(OutputStream):
    def __init__(self, *events):
        self.events = events

    def feed(self, event):
        return self.events


def test_the_end_flushes_each_stream_through_the_later_ones():
    chain = OpenChain([("first", Holding()), ("second", Holding())])
    assert chain.feed(Text("a")) == []
    assert chain.feed(Finished("length")) == [Text("a:length:length"), Finished("length")]


def test_a_stream_may_end_the_reply_and_nothing_follows():
    ending = Answering(Text("kept"), Finished("stop"), Text("dropped"))
    chain = OpenChain([("ending", ending), ("holding", Holding())])
    assert chain.feed(Text("a")) == [Text("kept:stop"), Finished("stop")]


def test_what_is_no_event_is_blamed_on_its_step():
    with pytest.raises(ServerError, match="`odd` failed: it gave a `str`, which is no event"):
        OpenChain([("odd", PluginStream(Answering("text")))]).feed(Text("a"))
