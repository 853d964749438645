"""Stand-ins for vLLM and SGLang that answer as their sources do, and say what a test tells them."""

import asyncio
import json
import threading

from aiohttp import web

from support.servers import free_port

KEY = "key-of-the-engine"
CONTEXT = 512
NAME = "name-at-the-engine"
# In a script, beside texts and token ids. A dict is sent as a frame.
HANG, BREAK, END = object(), object(), object()


class Upstream:
    def __init__(self, model):
        self.model, self._port = model, free_port()
        self.executor = {"kind": self.kind, "url": f"http://127.0.0.1:{self._port}", "api_key": KEY}
        self.reset()

    def reset(self):
        self.script, self.earlier = ["Hello."], []  # `earlier`: scripts or responses, used once
        self.seeded = {}  # scripts for the requests that have these seeds
        self.bodies, self.peers, self.aborts = [], set(), 0
        self.encode = lambda text: self.model.tokenizer.encode(text, add_special_tokens=False).ids
        self.health, self.tokens_per_frame, self.bytes_per_write = 200, 1, None
        self.cards = [{"id": NAME, "root": "/a/folder", "max_model_len": CONTEXT}]
        self.adapters = ["sql"]
        self.routed = False  # whether a router stands before it, which needs `model`
        self.killed_by = None  # Then it answers nothing but 503s.
        self.health_checks, self.health_tokens = 0, 0

    def __enter__(self):
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post(self.route, self._generate)
        if self.kind == "sglang":
            app.router.add_get("/server_info", self._server_info)
            app.router.add_get("/ready", self._health)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", self._port).start())
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @web.middleware
    async def _guard(self, request, handler):
        given = request.headers.get("Authorization")
        if self.killed_by:
            return web.json_response(self.error(503, self.killed_by), status=503)
        if request.path not in ("/health", "/ready") and given != f"Bearer {KEY}":
            return web.json_response({"error": f"Unauthorized: {given}"}, status=401)
        if request.method == "POST" and (refusal := self._unknown_model(await request.json())):
            return refusal
        return await handler(request)

    def _unknown_model(self, body):
        if "model" not in body:
            return web.json_response({"error": "no `model`"}, status=400) if self.routed else None
        known = body["model"] in [*self.adapters, *(card["id"] for card in self.cards)]
        if not known and (self.routed or self.kind == "vllm"):
            return web.json_response({"error": f"no model `{body['model']}`"}, status=404)
        return None

    async def _health(self, request):
        self.health_checks += 1
        self.health_tokens += self.kind == "sglang" and request.path == "/health"
        return web.Response(status=self.health)

    async def _models(self, request):
        return web.json_response({"data": self.cards})

    async def _server_info(self, request):
        return web.json_response({"max_req_input_len": CONTEXT - 9})

    async def _tokenize(self, request):
        return web.json_response({"tokens": self.encode((await request.json())["prompt"])})

    async def _generate(self, request):
        self.bodies.append(body := await request.json())
        self.peers.add(request.transport.get_extra_info("peername"))
        if cause := self.refusal(body["sampling_params"]):
            return web.json_response({"error": {"message": cause}}, status=400)
        if cause := self.fatal(body["sampling_params"]):
            self.killed_by = cause
            return web.json_response({"error": {"message": cause}}, status=500)
        script = self.earlier.pop(0) if self.earlier else self.script
        script = self.seeded.get(body["sampling_params"].get("seed"), script)
        if isinstance(script, web.Response):
            return script
        if not body.get("stream"):
            return web.json_response(self.whole(body, list(self._steps(body, script))))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            for step in self._steps(body, script):
                if step is HANG:
                    await asyncio.Event().wait()
                if step is BREAK:
                    request.transport.close()
                    return response
                for frame in [step] if isinstance(step, dict) else self.frames(body, *step):
                    await self._write(response, f"data: {json.dumps(frame)}\n\n".encode())
        except (asyncio.CancelledError, ConnectionError):
            self.aborts += 1
            raise
        await self._write(response, b"data: [DONE]\n\n")
        return response

    async def _write(self, response, data):
        size = self.bytes_per_write or len(data)
        for start in range(0, len(data), size):
            await response.write(data[start : start + size])
            await asyncio.sleep(0.001 if self.bytes_per_write else 0)

    def _steps(self, body, script):
        """The script's own items, and (all ids so far, how many are new, finish reason)."""
        ids, sent = [], 0
        for entry in [*script, min(self.model.end_token_ids)]:
            for item in self.encode(entry) if isinstance(entry, str) else [entry]:
                if item is END:
                    return
                if not isinstance(item, int):
                    yield item
                    continue
                ids.append(item)
                full = len(ids) == body["sampling_params"][self.limit]
                finish = "stop" if self.stops(body, item) else "length" if full else None
                if finish or len(ids) - sent == self.tokens_per_frame:
                    yield list(ids), len(ids) - sent, finish
                    sent = len(ids)
                if finish:
                    return
        yield ids, len(ids) - sent, "length"

    def stops(self, body, token_id):
        return token_id in body["sampling_params"]["stop_token_ids"]

    def refusal(self, sampling):
        """Why it answers with a 400, if it does."""
        sound = {
            "top_p": 0 < sampling["top_p"] <= 1,
            "repetition_penalty": 0 < sampling["repetition_penalty"] <= self.most_penalty,
            self.limit: sampling[self.limit] is None or sampling[self.limit] >= 1,
        }
        return next((f"bad {name}" for name in sound if not sound[name]), None)

    def fatal(self, sampling):
        """Why the engine dies of a request that it has accepted, if it does."""
        return None if 1e-30 < sampling["repetition_penalty"] < 1e30 else "logits are not finite"


def alternatives(count):
    """The chosen token always has a logprob of -9, and these beat it."""
    return [(100 + place, -1.0 - place) for place in range(count)]


class Vllm(Upstream):
    kind, route, limit = "vllm", "/inference/v1/generate", "max_tokens"
    most_penalty = float("inf")

    def refusal(self, sampling):
        labels = sampling.get("logprob_token_ids")
        if max(sampling["logprobs"] or 0, sampling["prompt_logprobs"] or 0) > 20:
            return "too many logprobs"
        if labels and sampling["logprobs"] not in (None, len(labels)):
            return "logprobs must be the number of logprob_token_ids"
        if len(set(sampling["stop_token_ids"])) > 128:
            return "too many stop_token_ids"
        return super().refusal(sampling)

    def fatal(self, sampling):
        if len(sampling["logit_bias"] or ()) > 1024:
            return "too many logit bias tokens"
        stops = self.model.end_token_ids.union(sampling["stop_token_ids"])
        if sampling["min_tokens"] and len(stops) > 128:
            return "too many stop tokens"
        return super().fatal(sampling)

    def error(self, status, message):
        return {"error": {"message": message, "type": "Error", "param": None, "code": status}}

    def frames(self, body, ids, new, finish):
        usage = self._usage(body, ids)
        continuous = body["stream_options"].get("continuous_usage_stats")
        choice = self._choice(body, ids[len(ids) - new :], finish)
        yield {"request_id": "r", "choices": [choice], "usage": usage if continuous else None}
        if finish:
            yield {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 2}}}

    def whole(self, body, steps):
        ids, _, finish = steps[-1]
        count = body["sampling_params"]["prompt_logprobs"]
        scores = [
            {entry.pop("token_id"): entry for entry in self._scores(token_id, alternatives(count))}
            for token_id in body["token_ids"][1:]
        ]
        choices, usage = [self._choice(body, ids, finish)], self._usage(body, ids)
        return {"choices": choices, "usage": usage, "prompt_logprobs": [None, *scores]}

    def _usage(self, body, ids):
        prompt = len(body["token_ids"]) + 100 * len(body.get("content_parts", ()))
        return {"prompt_tokens": prompt, "completion_tokens": len(ids)}

    def _choice(self, body, ids, finish):
        sampling, logprobs = body["sampling_params"], None
        if sampling["logprobs"] is not None:
            labels = [(i, -i / 100) for i in sampling.get("logprob_token_ids", ())]
            rows = [self._scores(i, labels or alternatives(sampling["logprobs"])) for i in ids]
            logprobs = {"content": [row[0] | {"top_logprobs": row} for row in rows]}
        return {"index": 0, "token_ids": ids, "logprobs": logprobs, "finish_reason": finish}

    def _scores(self, token_id, others):
        ranked = [{"token_id": i, "logprob": x, "rank": n} for n, (i, x) in enumerate(others, 1)]
        return [{"token_id": token_id, "logprob": -9.0, "rank": 30}, *ranked]


class Sglang(Upstream):
    kind, route, limit = "sglang", "/generate", "max_new_tokens"
    incremental, most_penalty = False, 2

    def refusal(self, sampling):
        return "bad top_k" if sampling["top_k"] == 0 else super().refusal(sampling)

    def fatal(self, sampling):
        """Every grammar is taken to end before `min_new_tokens`."""
        if sampling["min_new_tokens"] and "structural_tag" in sampling:
            return "no token is allowed"
        return super().fatal(sampling)

    def error(self, status, message):
        """As an ordinary frame, with a token that was sent before."""
        finish = {"type": "abort", "message": message, "status_code": status}
        return {"output_ids": [77], "meta_info": {"finish_reason": finish, "completion_tokens": 1}}

    def stops(self, body, token_id):
        if "structural_tag" in body["sampling_params"] and token_id in self.model.end_token_ids:
            return True  # Unlike vLLM, it ends a reply whose grammar has ended.
        return not body["sampling_params"]["ignore_eos"] and super().stops(body, token_id)

    def frames(self, body, ids, new, finish):
        listed, prompt = ids[len(ids) - new :] if self.incremental else ids, body["input_ids"]
        meta = {
            "finish_reason": finish and {"type": finish},
            "prompt_tokens": len(prompt) + 100 * len(body.get("image_data", ())),
            "completion_tokens": len(ids),
            "cached_tokens": 2,
        }
        if body.get("return_logprob"):
            scored = prompt[1:] if body["logprob_start_len"] == 0 else []
            meta["output_token_logprobs"] = [[-9.0, i, None] for i in listed]
            meta["input_token_logprobs"] = [[None, prompt[0], None]]
            meta["input_token_logprobs"] += [[-9.0, i, None] for i in scored]
            if top := [[x, i, None] for i, x in alternatives(body["top_logprobs_num"])]:
                meta["output_top_logprobs"] = [top] * len(listed)
                meta["input_top_logprobs"] = [None, *[top] * len(scored)]
            if labels := [[-i / 100, i, None] for i in body.get("token_ids_logprob", ())]:
                meta["output_token_ids_logprobs"] = [labels] * len(listed)
        yield {"text": "unused", "output_ids": listed, "meta_info": meta}


class IncrementalSglang(Sglang):
    incremental = True
