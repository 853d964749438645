"""A model under its served name: its middleware, its chains and its executor, put together."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TypeVar

import msgspec

from tokenlane.pipeline.attachment import Attachment, data_url
from tokenlane.pipeline.attachment_gate import AttachmentGate, have_attachments, needs_reading
from tokenlane.pipeline.chain import InputChain, run_processor
from tokenlane.pipeline.errors import PluginMistake, RequestError
from tokenlane.pipeline.events import Refusal, Token, Usage
from tokenlane.pipeline.executor import EncodingRequest, Executor, GenerationRequest
from tokenlane.pipeline.heavy_work import with_pauses
from tokenlane.pipeline.hooks import started
from tokenlane.pipeline.middleware_choice import MiddlewareChoice, Place
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.observer import GenerationLog, RequestObserver
from tokenlane.pipeline.output_chain import OpenChain, OutputChain
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.processor import ChainKind, Ending, InputProcessor, Plugin
from tokenlane.pipeline.reply import AnyChoice, Choice, Reply, tell_ending
from tokenlane.pipeline.request import Chat, Completion, Embedding, InputRequest, TextPart
from tokenlane.pipeline.request_thread import current_observer, in_thread
from tokenlane.pipeline.resolve import resolve, resolve_encoding
from tokenlane.pipeline.stack import Layers, MiddlewareStack
from tokenlane.pipeline.truncation import drop_oldest_turns

# Runs the input chain of the named model elsewhere. If told to, it also explains each step.
Preprocess = Callable[[str, InputRequest, bool], None]

_STARTED_AT_ONCE = 4  # of the generations that middleware asks for, for one reply
T = TypeVar("T")
_CHAINS: dict[type, ChainKind] = {Chat: "chat", Completion: "completion", Embedding: "embedding"}


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """All that an API may ask of a model. It holds no state of any request."""

    name: str
    info: ModelInfo
    input: Mapping[ChainKind, InputChain]
    output: OutputChain
    constrain: InputProcessor
    executor: Executor
    middleware: MiddlewareStack
    private_chains: frozenset[ChainKind] = frozenset()  # They may add the operator's own text.
    attachments: AttachmentGate = field(default_factory=AttachmentGate, compare=False)
    base: str = ""  # If this is an adapter, the name of the model that it adapts.
    peers: Mapping[str, "ServedModel"] = field(default_factory=dict, repr=False, compare=False)
    preprocess: Preprocess | None = None
    # Each request works on a copy of the model with its own.
    observer: RequestObserver = field(default_factory=RequestObserver)

    def input_steps(self) -> list[tuple[str, Plugin]]:
        return [step for chain in self.input.values() for step in chain.steps]

    def notes(self) -> list[str]:
        """What the plugins found out about the model, for the operator."""
        steps = [*self.middleware.steps, *self.output.steps, *self.input_steps()]
        found = [f"{name}: {n}" for name, step in steps for n in step.notes()]
        return list(dict.fromkeys(found))

    @contextmanager
    def plugins_started(self) -> Iterator[None]:
        """It blocks, so never enter or leave it on the server's loop."""
        with started([*self.input_steps(), *self.output.steps]), self.middleware.started():
            yield

    def peer(self, name: str) -> "ServedModel":
        """Another served model, working for the same request."""
        if name not in self.peers:
            served = ", ".join(f"`{each}`" for each in self.peers)
            raise PluginMistake(f"it asked for a model that is not among those served: {served}")
        return replace(self.peers[name], observer=self.observer.for_model(name))

    def prepare(self, request: InputRequest, *, explain: bool = False) -> None:
        """Run the input chain. It may be slow, so never call it on the event loop."""
        self.apply_caller_settings(request)
        self.read_attachments(request, explain=explain)
        if self.preprocess:
            self.preprocess(self.name, request, explain)
        else:
            self.chain_for(request).run(request, explain=explain)
        self.observer.prepared(request.timings, request.prompt or request.token_ids)

    def read_attachments(self, request: InputRequest, *, explain: bool = False) -> None:
        """The chain's first stage, once the uploads that parts name have been looked up."""
        for part in request.parts():
            if not isinstance(part, TextPart) and part.file_id and not part.url:
                stored = self.observer.read_file(part.file_id, part.param)
                part.url = data_url(stored.data)
                if isinstance(part, Attachment):
                    part.name = part.name or stored.name
        current_observer.set(self.observer)
        self.chain_for(request).read_attachments(request, explain=explain)

    def read_ahead(self, request: InputRequest) -> None:
        """So that middleware sees what attachments hold, and copies do not read them again."""
        if any(map(needs_reading, request.parts())):
            self.apply_caller_settings(request)
            self.read_attachments(request)
            self.observer.prepared(request.timings, None)
            request.timings = []  # With any, it would count as used up.

    async def prepared_by(self, work: Callable[[], T], requests: Sequence[InputRequest]) -> T:
        """Runs work that prepares these requests in a thread."""
        gated = await have_attachments(requests)
        async with self.attachments.of(self.observer.share) if gated else nullcontext():
            return await in_thread(work)

    def apply_caller_settings(self, request: InputRequest) -> None:
        request.caller, request.cache_salt = self.observer.caller, self.observer.cache_salt
        if self.observer.keeps_secrets and self._could_guess_at_a_prompt(request):
            request.cache_salt += "-open"
        request.share = self.observer.share
        request.token_limit = request.token_limit or self.observer.token_limit

    def chain_for(self, request: InputRequest) -> InputChain:
        if self.info.task == "transcribe":
            message = f"The model `{self.name}` takes no text: its task is to transcribe."
            raise RequestError(message, param="model", code="unsupported_route")
        if (kind := _CHAINS[type(request.payload)]) not in self.input:
            wanted = "chats" if kind == "chat" else "raw prompts"
            message = f"The model `{self.name}` takes no {wanted} (`input.{kind}` is off)."
            raise RequestError(message, param="model", code="unsupported_route")
        return self.input[kind]

    def count_tokens(self, request: InputRequest) -> int:
        """Prepares it as a trial, and counts its images' tokens too. The executor must be up."""
        request.trial = True
        return self._prepared_length(request)

    def truncate(self, request: InputRequest) -> None:
        """Drops the oldest turns of a chat that asks for it, and does not fit."""
        if isinstance(request.payload, Chat) and request.payload.truncate:
            self.read_ahead(request)
            context = self.executor.capabilities.context_length
            drop_oldest_turns(request, context, lambda each: self.count_tokens(each.copy()))

    async def encode(
        self, requests: Sequence[InputRequest], dimensions: int | None = None
    ) -> list[bytes]:
        def resolved(request: InputRequest) -> EncodingRequest:
            able = self.executor.capabilities
            request.token_limit = able.context_length
            self.prepare(request, explain=bool(self._log(request)))
            encoding = resolve_encoding(request, self.info, able, dimensions)
            self.observer.submitting(len(encoding.token_ids))
            return encoding

        return await self.executor.encode(
            await asyncio.to_thread(lambda: list(map(resolved, with_pauses(requests))))
        )

    async def generate(
        self, requests: Sequence[InputRequest], n: int = 1, *, confirm: bool = True
    ) -> Reply:
        """Start `n` choices for each request. Any refusal is raised here, with nothing running.

        Without `confirm` it does not wait in an engine's queue, so the reply may fail later.
        """
        if not (layers := self._layers_for(requests[0])):
            return await self._start(requests, range(n), confirm=confirm)
        for request in requests:
            self.apply_caller_settings(request)
            if await have_attachments([request]):
                await self.prepared_by(partial(self.read_ahead, request), [request])
        copies = await asyncio.to_thread(_copies, requests, n) if n > 1 else requests
        reply, starting = Reply(n), asyncio.Semaphore(_STARTED_AT_ONCE)
        try:
            for index, request in enumerate(copies):
                await give_way()
                place = Place(index % n, count(), starting)
                reply.choices.append(MiddlewareChoice(self, layers, request, place))
            for choice in reply.choices[::n]:
                assert isinstance(choice, MiddlewareChoice)
                await choice.begun(or_submitted=not confirm)
        except BaseException:
            reply.close()
            raise
        return reply

    async def start_choice(self, request: InputRequest, place: Place) -> AnyChoice:
        """Past the middleware."""
        async with place.starting:
            await give_way()
            return (await self._start([request], [place.index], confirm=False)).choices[0]

    async def start_stack(self, request: InputRequest, place: Place) -> AnyChoice:
        if layers := self._layers_for(request):
            return MiddlewareChoice(self, layers, request, place)
        return await self.start_choice(request, place)

    async def score(self, requests: Sequence[InputRequest]) -> tuple[list[list[float]], Usage]:
        """The logprob of each request's `label_token_ids` as its next token."""
        scores: list[list[float]] = [[] for _ in requests]
        refusal = ""
        with closing(await self.generate(requests)) as reply:
            async with aclosing(reply.events()) as steps:
                async for index, events in steps:
                    reply.choices[index].last_tokens = ()  # Or all would be freed at once.
                    for event in events:
                        if isinstance(event, Token) and event.logprobs:
                            scores[index] = [logprob for _, logprob in event.logprobs.top]
                        refusal += event.text if isinstance(event, Refusal) else ""
            if not all(scores):
                message = refusal or "This model's middleware gave no scores."
                raise RequestError(message, param="items", code="content_filter")
            return scores, reply.usage

    def _could_guess_at_a_prompt(self, request: InputRequest) -> bool:
        """In a cache that it shared with private chats, `cached_tokens` would confirm a guess."""
        if isinstance(request.payload, Chat) and "chat" in self.private_chains:
            return False
        sharing = (each for each in self.peers.values() if each.executor is self.executor)
        return any("chat" in each.private_chains for each in sharing)

    def _layers_for(self, request: InputRequest) -> Layers:
        self.chain_for(request)  # A route that is off is refused before any middleware runs.
        return self.middleware.layers_for(_CHAINS[type(request.payload)])

    async def _start(
        self, requests: Sequence[InputRequest], indexes: Sequence[int], *, confirm: bool
    ) -> Reply:
        logs = [self._log(request) for request in requests]
        resolved = await self.prepared_by(
            lambda: list(map(self._resolve, with_pauses(requests), logs)), requests
        )
        reply, streams = Reply(len(indexes)), []
        try:
            for request, log, (generation, length) in zip(requests, logs, resolved, strict=True):
                for index in indexes:
                    await give_way()
                    chain = await self._open(request)
                    try:
                        steps = await self.executor.submit(_for_choice(generation, index))
                    except BaseException as error:
                        ending: Ending = "error" if isinstance(error, Exception) else "abort"
                        tell_ending(chain, ending, Usage(), nullcontext())
                        raise
                    own = log if index == indexes[0] else self._log(request)
                    reply.choices.append(Choice(request, length, chain, steps, self.observer, own))
                    streams.append(steps)
            if confirm and streams:  # Later ones may be queued until this one has been read.
                await self.executor.confirm(streams[0])
        except BaseException:
            reply.close()
            raise
        return reply

    def _log(self, request: InputRequest) -> GenerationLog | None:
        return self.observer.log(self.name, self.info, request)

    def _prepared_length(self, request: InputRequest, *, explain: bool = False) -> int:
        request.context_length = self.executor.capabilities.context_length
        self.prepare(request, explain=explain)
        return self.executor.prompt_length(request.token_ids or (), request.images)

    def _resolve(
        self, request: InputRequest, log: GenerationLog | None
    ) -> tuple[GenerationRequest, int]:
        request.token_limit = self.executor.capabilities.context_length
        self.truncate(request)
        length = self._prepared_length(request, explain=bool(log))
        run_processor("constrain", self.constrain, request, explain=bool(log))
        self.observer.prepared(request.timings[-1:], None)
        generation = resolve(request, self.info, self.executor.capabilities, length)
        self.observer.submitting(length)
        if self.base:
            generation = msgspec.structs.replace(generation, adapter=self.name)
        return generation, length

    async def _open(self, request: InputRequest) -> OpenChain:
        if request.sampling.label_token_ids:  # Scores have no text for the output chain.
            return OpenChain(())
        output = self.output
        return (
            output.open(request) if output.inline else await asyncio.to_thread(output.open, request)
        )


def _copies(requests: Sequence[InputRequest], n: int) -> list[InputRequest]:
    return [request.copy() for request in requests for _ in range(n)]


def _for_choice(request: GenerationRequest, index: int) -> GenerationRequest:
    """With one seed for all, the choices would be identical."""
    if request.seed is None:
        return request
    return msgspec.structs.replace(request, seed=(request.seed + index) % 2**64)
