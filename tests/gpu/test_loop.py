"""The overlapped loop and the device's sampler, against the plain ones over a fake model."""

import json
import random
import zlib
from itertools import takewhile

import pytest
import torch

from support.engines import generate, request
from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.backends.cuda.sampler import DeviceSampler
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.grammar.compilation.lowering import compile_grammar, lower_grammar
from tokenlane.engine.grammar.worker.matching import Grammars
from tokenlane.engine.local.messages import Grammar, GrammarVocabulary, NextGrammar, Submit
from tokenlane.engine.models.base import Runner
from tokenlane.engine.sampling.sampler import HostSampler
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.states import StateSlots
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.engine.worker.loop import Engine
from tokenlane.engine.worker.notes import StartupNotes

SPELLINGS = ["", "<mark>", *'{}[]":, 0123456789abcdefglmnrstu', '{"', '":', "name", "age", "ab"]
VOCABULARY = len(SPELLINGS) + 2
HUNGRY, NOT_A_NUMBER = VOCABULARY - 2, VOCABULARY - 1
TABLE = torch.randn(2, 997, VOCABULARY, generator=torch.Generator().manual_seed(0))
TABLE[0, :, HUNGRY:] = -100
slow = pytest.mark.slow


class FakeModel(Runner):
    """The last token decides the most, so it repeats itself. All that its cache holds counts."""

    allocate_cache = None

    def __init__(self, backend, recurrent):
        self.backend, self.cache, self.states, self.recurrent = backend, {}, {}, recurrent
        self.drafted = self.pending_drafted = self.mixed_steps = 0
        self.most_sequences = 99

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def forward(self, chunks):
        if len(chunks) > self.most_sequences or any(HUNGRY in c.history[: c.end] for c in chunks):
            raise torch.OutOfMemoryError
        self.drafted += sum(len(chunk.draft) for chunk in chunks)
        self.pending_drafted += sum(len(chunk.draft) for chunk in chunks if chunk.pending)
        self.mixed_steps += len({chunk.pending for chunk in chunks}) == 2
        batch = self.backend.stage(chunks)
        self.cache |= zip(batch.whole.slots.tolist(), batch.token_ids.tolist(), strict=True)
        rows, positions = [torch.zeros(0, VOCABULARY)], iter(batch.positions.tolist())
        for chunk in chunks:
            length = [next(positions) for _ in chunk.token_ids][-1] + 1
            places = (divmod(position, BLOCK_TOKENS) for position in range(length))
            seen = [self.cache[chunk.blocks[index] * BLOCK_TOKENS + at] for index, at in places]
            if self.recurrent:
                assert not chunk.start or self.states[chunk.state] == seen[: chunk.start]
                self.states[chunk.state] = seen
            for end in range(length - chunk.logit_rows + 1, length + 1):
                row = (
                    3 * TABLE[0, seen[end - 1]] + TABLE[1, zlib.crc32(bytes(seen[:end])) % 997] / 4
                )
                rows.append(row[None] * (torch.nan if NOT_A_NUMBER in seen else 1))
        return torch.cat(rows).to(self.backend.device)


def make_engine(gpu=None, blocks=100, tokens=32, sequences=8, drafts=True, grammars=None, states=0):
    budget = Budget(tokens=tokens, sequences=min(sequences, tokens), logit_rows=24)
    plain = TorchBackend(torch.device("cpu"), torch.float32)
    backend = GpuBackend(gpu, torch.float32, StartupNotes()) if gpu else plain
    model = FakeModel(backend, recurrent=bool(states))
    scheduler = Scheduler(
        BlockPool(blocks),
        budget,
        drafter=Drafter() if drafts and not states else None,
        states=StateSlots(BlockPool(states), model.copy_state) if states else None,
    )
    scheduler.costs.observe = lambda rows, seconds: None  # The clock must not steer a test.
    if gpu is None:
        return Engine(model, scheduler, HostSampler(), grammars)
    backend.use_triton(budget, 256)
    sampler = DeviceSampler(gpu, backend.stager.results, budget.logit_rows, VOCABULARY)
    return Engine(model, scheduler, sampler, grammars, overlap=True)


def overlap(engine):
    statistics = engine.take_statistics()
    return statistics.overlapped_steps / statistics.steps


def any_request(rng, stem):
    choices = {
        "temperature": [0, 0, 0.7, 1.5],
        "top_k": [0, 0, 5],
        "top_p": [1, 1, 0.8],
        "min_p": [0, 0, 0.1],
        "repetition_penalty": [1, 1, 1.3],
        "presence_penalty": [0, 0, 0.5],
        "frequency_penalty": [0, 0, 0.2],
        "logit_bias": [(), ((3, 2.0), (7, -4.0))],
        "stop_token_ids": [frozenset(), frozenset({4, 9})],
        "min_tokens": [0, 5],
        "logprobs": [None, 0, 3],
        "prompt_logprobs": [None, None, None, 1],
        "label_token_ids": [(), (), (5, 2)],
    }
    prompt = stem[: rng.randint(1, 60)] + rng.choices(range(HUNGRY), k=rng.randint(0, 9))
    settings = {name: rng.choice(values) for name, values in choices.items()}
    return request(prompt, rng.choice([0, 1, 9, 25, 40]), seed=rng.randrange(99), **settings)


def assert_same(ours, expected):
    assert (ours.failure, ours.ids) == (expected.failure, expected.ids)
    assert ours.steps[-1].finish_reason == expected.steps[-1].finish_reason
    scored = [
        [*result.tokens, *(result.steps[0].prompt_logprobs or ())] for result in (ours, expected)
    ]
    for a, b in zip(*([token.logprobs for token in each] for each in scored), strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert (a.rank, a.logprob) == (b.rank, pytest.approx(b.logprob, abs=1e-4))
            assert dict(a.top) == pytest.approx(dict(b.top), abs=1e-4)


@pytest.mark.parametrize(
    ("seed", "states"),
    [
        *(pytest.param(n, 0, marks=slow if n > 2 else ()) for n in range(60)),
        *(pytest.param(n, n % 9 + 1, marks=slow if n > 2 else ()) for n in range(2, 60, 3)),
    ],
)
def test_any_load_gives_the_tokens_of_the_plain_loop(gpu, seed, states):
    rng = random.Random(seed)
    blocks, tokens = rng.randint(7, 20), rng.choice([1, 5, 16, 64])
    engine = make_engine(gpu, blocks, tokens, sequences=rng.randint(1, 8), states=states)
    stems = [rng.choices(range(HUNGRY), k=60) for _ in range(2)]
    requests = [any_request(rng, rng.choice(stems)) for _ in range(10)]
    expected = generate(make_engine(drafts=False), requests)
    for pair in zip(generate(engine, requests, stagger=rng.randint(0, 3)), expected, strict=True):
        assert_same(*pair)
    assert overlap(engine)
    assert engine.scheduler.pool.free == blocks


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.3, "frequency_penalty": 0.02}])
def test_steps_overlap_with_drafts_and_after_them(gpu, settings):
    engine, requests = make_engine(gpu), [request([5], 120, seed=1, **settings)]
    (ours,), (expected,) = generate(engine, requests), generate(make_engine(drafts=False), requests)
    assert_same(ours, expected)
    assert overlap(engine) >= 0.9
    assert engine.runner.pending_drafted
    assert max(len(step.tokens) for step in ours.steps) > 2


def test_steps_overlap_while_prompts_join(gpu):
    engine = make_engine(gpu, drafts=False)
    requests = [request([index] * 70, 8, logprobs=None) for index in range(8)]
    for pair in zip(generate(engine, requests, 2), generate(make_engine(), requests), strict=True):
        assert_same(*pair)
    assert engine.runner.mixed_steps > 10
    assert overlap(engine) >= 0.9


class Gambler:
    """Drafts what the reference gave, and then often wrong tokens."""

    def __init__(self, rng, expected):
        self.rng, self.expected = rng, expected

    def draft(self, sequences, room, costs):
        drafts = {}
        for place, each in enumerate(sequences):
            coming = self.expected[each.id].ids[each.generated :]
            pairs = zip(coming, each.pending_draft, strict=False)
            shared = min(len(list(takewhile(lambda x: x[0] == x[1], pairs))) + 1, each.pending)
            draft = coming[shared:][: self.rng.randint(0, 9)] + [1] * self.rng.randint(0, 6)
            most = each.request.max_tokens - each.generated - each.pending - 1
            drafts[place] = draft[: max(min(room, most), 0)]
            room -= len(drafts[place])
        return drafts


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=slow) for n in range(3, 30))])
def test_drafts_may_follow_drafts_that_are_still_in_flight(gpu, seed):
    rng = random.Random(seed)
    requests = [any_request(rng, rng.choices(range(HUNGRY), k=60)) for _ in range(6)]
    expected = generate(make_engine(drafts=False), requests)
    engine = make_engine(gpu, blocks=(blocks := rng.randint(7, 14)), sequences=3)
    engine.scheduler._drafter = Gambler(rng, expected)
    for pair in zip(generate(engine, requests), expected, strict=True):
        assert_same(*pair)
    assert engine.runner.pending_drafted
    assert engine.scheduler.pool.free == blocks


def test_what_overlapped_steps_generated_serves_as_a_prefix(gpu):
    engine = make_engine(gpu, drafts=False)
    (first,) = generate(engine, [request([5], 40)])
    follow_up = [request([5, *first.ids, 6])]
    (second,) = generate(engine, follow_up)
    assert second.steps[0].cached_tokens == 32
    assert_same(second, generate(make_engine(), follow_up)[0])


def test_steps_overlap_over_a_recurrent_state_and_leave_a_snapshot_of_it(gpu):
    engine = make_engine(gpu, states=3)
    (first,) = generate(engine, [request([5] * 30, 40)])
    assert overlap(engine) >= 0.9
    follow_up = [request([*[5] * 30, *first.ids, 6])]
    (second,) = generate(engine, follow_up)
    assert second.steps[0].cached_tokens == 64
    assert_same(second, generate(make_engine(), follow_up)[0])


def test_an_abort_drops_the_token_in_flight(gpu):
    engine = make_engine(gpu)
    for index in range(2):
        engine.add(index, request([index] * 5, 3))
    assert not engine.step().steps
    engine.remove(0)
    assert [index for _ in range(3) for index, _ in engine.step().steps] == [1, 1, 1]
    assert (engine.busy, engine.scheduler.pool.free) == (False, 100)


@pytest.mark.parametrize(("poison", "reason"), [(HUNGRY, "memory"), (NOT_A_NUMBER, "no token")])
def test_one_bad_sequence_fails_alone(gpu, poison, reason):
    engine = make_engine(gpu)
    prompts = [[1] * 20, [2] * 40 + [poison], [2] * 40, [3]]
    requests = [request(prompt, 20, temperature=1, top_p=0.9, seed=0) for prompt in prompts]
    results = generate(engine, requests, stagger=2)
    assert reason in results.pop(1).failure
    for result in results:
        assert_same(result, generate(make_engine(), [result.request])[0])
    assert engine.scheduler.pool.free == 100


def test_a_batch_that_runs_out_of_memory_is_preempted_and_finishes(gpu):
    engine, requests = make_engine(gpu), [request([index] * 9, 6) for index in range(4)]
    engine.runner.most_sequences = 2
    for pair in zip(generate(engine, requests, 1), generate(make_engine(), requests), strict=True):
        assert_same(*pair)
    assert engine.scheduler.preemptions


def test_sequences_that_join_after_a_failed_step_lose_no_token(gpu):
    engine = make_engine(gpu)
    engine.runner.most_sequences = 1
    for index in (1, 2):
        engine.add(index, request([index], 1))
    assert not engine.step().steps
    for index in (8, 9):
        engine.add(index, request([index], 1))
    assert [index for index, _ in engine.step().steps] == [1, 2, 8, 9]


def make_grammars():
    spellings = [text.encode() for text in (*SPELLINGS, "", "")]
    return Grammars(GrammarVocabulary(tokens=spellings, end_ids=[0], control_ids=[1]))


@pytest.mark.parametrize("states", [0, 2])
def test_a_sequence_waits_at_a_cue_for_its_next_grammar(gpu, states):
    def grammar(rest):
        source = {"type": "grammar", "grammar": f'root ::= "{"c1" * 6}d" {rest}'}
        return Grammar(rest.encode(), lower_grammar(json.dumps(source).encode(), 99).encode(), True)

    def run(engine, first, cues):
        asked, ids = request([2], 40, frequency_penalty=1.0, stop_token_ids=frozenset({0})), []
        engine.handle(Submit(0, asked, grammar(first), cues=cues))
        while engine.busy:
            outputs = engine.step()
            ids += [token.id for _, step in outputs.steps for token in step.tokens]
            if outputs.wanted_tools:
                assert (outputs.wanted_tools, len(ids)) == ([(0, ["tool"])], 7)
                assert not any(engine.step().steps for _ in range(3))
                engine.handle(NextGrammar(0, grammar("[c1de]{20}")))
        return ids

    ours = run(
        make_engine(gpu, grammars=make_grammars(), states=states), '"e"', {"tool": ["1c1c1c"]}
    )
    assert ours == run(make_engine(drafts=False, grammars=make_grammars()), "[c1de]{20}", {})
    assert len(ours) == 34


@pytest.mark.parametrize("drafts", [False, True])
def test_grammars_give_the_tokens_of_the_plain_loop(gpu, drafts):
    grammars = make_grammars()
    fields = {"name": {"type": "string"}, "flags": {"enum": ["transfer", 12]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    source = {"type": "json_schema", "json_schema": schema, "style": "json"}
    compiled = compile_grammar(json.dumps(source).encode(), grammars.tokenizer, compact_json=True)
    grammar = Grammar(b"key", compiled.serialize_json().encode())
    bias = ((1, 50.0), (SPELLINGS.index('"'), 3.0), (SPELLINGS.index("n"), 1.0))
    requests = [
        request([seed + 2], 80, temperature=2, seed=seed, logit_bias=bias, stop_token_ids=stops)
        for seed, stops in enumerate([frozenset({0})] * 3 + [frozenset()])
    ]

    def run(engine):
        add = engine.add
        engine.add = lambda index, each: add(
            index, each, grammars.matcher(grammar, each.stop_token_ids) if index else None
        )
        return generate(engine, requests, stagger=7)

    engine = make_engine(gpu, drafts=drafts)
    results = run(engine)
    for pair in zip(results, run(make_engine(drafts=False)), strict=True):
        assert_same(*pair)
    for result in results[1:]:
        assert json.loads("".join(SPELLINGS[i] for i in result.ids)).keys() == fields.keys()
        assert 1 not in result.ids
    assert overlap(engine) >= 0.9
    assert bool(engine.runner.drafted) == drafts
