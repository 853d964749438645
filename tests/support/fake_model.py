"""An engine over a fake model whose output depends on all that its cache holds."""

import zlib

import torch

from tokenlane.engine.sampling.sampler import HostSampler
from tokenlane.engine.scheduling.batch import PENDING
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.worker.loop import Engine

VOCABULARY = 50
ECHO, CRASH, NOT_A_NUMBER = 47, 48, 49


def follower(history):
    return history[-30] if history[0] == ECHO else zlib.crc32(bytes(history)) % 40


def continuation(prompt, length):
    history = list(prompt)
    for _ in range(length):
        history.append(follower(history))
    return history[len(prompt) :]


class FakeModel:
    def __init__(self):
        self.cache, self.steps = {}, []

    def forward(self, chunks):
        self.steps.append([(chunk.sequence_id, chunk.end - chunk.start) for chunk in chunks])
        if any(CRASH in chunk.history[: chunk.end] for chunk in chunks):
            raise RuntimeError("crash")
        for chunk in chunks:
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                if token_id == PENDING:  # A device would still have it from the step before.
                    token_id = follower([self.cache[self.slot(chunk, x)] for x in range(position)])
                self.cache[self.slot(chunk, position)] = token_id
        rows = [torch.zeros(0, VOCABULARY)]
        for chunk in chunks:
            seen = [self.cache[self.slot(chunk, position)] for position in range(chunk.end)]
            for end in range(chunk.end - chunk.logit_rows + 1, chunk.end + 1):
                rows.append(torch.zeros(1, VOCABULARY))
                rows[-1][0, follower(seen[:end])] = torch.nan if NOT_A_NUMBER in seen else 9
        return torch.cat(rows)

    @staticmethod
    def slot(chunk, position):
        return chunk.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS


def make_engine(blocks=100, tokens=32, sequences=8, overlap=False, **options):
    budget = Budget(tokens=tokens, sequences=min(sequences, tokens), logit_rows=max(sequences, 8))
    return Engine(
        FakeModel(), Scheduler(BlockPool(blocks), budget, **options), HostSampler(), overlap=overlap
    )


class FixedCosts(StepCosts):
    def __init__(self, per_row):
        super().__init__()
        super().observe(10**6, 10**6 * per_row)

    def observe(self, rows, seconds):
        pass
