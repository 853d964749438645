"""Metrics, logs, spans and the OpenAPI document."""

import json
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from schemathesis import GenerationMode

from support.conversations import TIDE, user
from support.models import served
from support.servers import in_thread, metric, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import ServerError
from tokenlane.apis.observability.logs import configure_logging
from tokenlane.apis.settings import ApiSettings

CHAT = "/v1/chat/completions"


def test_metrics_count_what_happened(smol):
    with in_thread(served(smol, name="m", executor=EXECUTOR)) as server:

        def ask(*script, **fields):
            server.executor.script = script
            return server.http.post(CHAT, json={"messages": [user("Hi")], **fields})

        usage = ask("One two three").json()["usage"]
        assert metric(server, "prompt_tokens_total", model_name="m") == usage["prompt_tokens"]
        assert metric(server, "generation_tokens_total") == usage["completion_tokens"] == 4
        assert metric(server, "time_to_first_token_seconds_count") == 1
        assert metric(server, "inter_token_latency_seconds_count") == 3
        for processor in ("chat_template", "tokenize", "constrain", "detokenize"):
            assert metric(server, "processor_time_seconds_count", processor=processor) == 1
        ask("no JSON", guided_json={})
        ask("<tool_call>nonsense</tool_call>", tools=[TIDE])
        ask("a", ServerError("broken"), stream=True)
        ask("a", temperature=9)
        server.executor.script = ["a", HANG]
        with server.http.stream("POST", CHAT, json={"messages": [user("Hi")], "stream": True}):
            pass
        wait_for(lambda: metric(server, "requests_total", outcome="aborted"))
        outcomes = ("success", "refused", "error", "aborted")
        assert [metric(server, "requests_total", route=CHAT, outcome=x) for x in outcomes] == [
            2,
            2,
            1,
            1,
        ]
        assert (
            metric(server, "validation_failures_total")
            == metric(server, "parse_failures_total")
            == 1
        )
        server.http.get("/private/path")
        assert "private" not in server.http.get("/metrics").text


@pytest.mark.parametrize("log_prompts", [False, True])
def test_logs_carry_the_request_id_and_text_only_when_asked(smol, capsys, monkeypatch, log_prompts):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging(ApiSettings(log_prompts=log_prompts))
    chain = ["support.plugins:Trouble", "chat_template", "tokenize"]
    model = served(smol, executor=EXECUTOR, input={"chat": chain})
    with in_thread(model, log_prompts=log_prompts, api_keys=["the-key"]) as server:
        server.http.headers["authorization"] = "Bearer the-key"
        body = {"messages": [user("My\ndiary")]}
        good = server.http.post(CHAT, json=body, headers={"x-request-id": "mine-1"})
        bad = server.http.post(
            CHAT, json=body | {"trouble": "raise"}, headers={"x-request-id": 'a "b'}
        )
    log = capsys.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()]
    assert good.headers["x-request-id"] == "mine-1"
    ends = {
        x["request_id"]: (x["status"], x["outcome"]) for x in lines if x["message"] == "request"
    }
    assert ends == {"mine-1": (200, "success"), bad.headers["x-request-id"]: (500, "error")}
    (failure,) = (line for line in lines if "traceback" in line)
    assert failure["request_id"] == bad.headers["x-request-id"] != 'a "b'
    assert ("diary" in log) == ("KeyError: 'secret'" in log) == log_prompts
    assert "the-key" not in log


def test_a_log_that_nobody_reads_holds_nothing_up(monkeypatch):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)  # so that a fault is an error, not a hang
    with (
        os.fdopen(reading) as reader,
        os.fdopen(writing, "w") as pipe,
        monkeypatch.context() as patch,
    ):
        patch.setattr(logging.root, "handlers", [])
        patch.setattr("sys.stderr", pipe)
        configure_logging(ApiSettings())
        patch.setattr(logging.root.handlers[0], "handleError", pytest.fail)
        for _ in range(3000):
            logging.getLogger("tokenlane.requests").info("request")
        assert json.loads(reader.readline())["message"] == "request"


def test_spans_reach_a_collector_under_the_clients_trace(smol, monkeypatch):
    spans, trace_id = [], "ab" * 16

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            (resource,) = ExportTraceServiceRequest.FromString(body).resource_spans
            spans.extend(resource.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}"
        )
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        with in_thread(served(smol, executor=EXECUTOR), tracing=True) as server:
            parent = {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
            server.http.post(CHAT, json={"messages": [user("Hi")]}, headers=parent)
            (whole,) = wait_for(lambda: [span for span in spans if span.name == f"POST {CHAT}"])
        collector.shutdown()
    assert {span.trace_id.hex() for span in spans} == {trace_id}
    inner = {span.name for span in spans if span.parent_span_id == whole.span_id}
    assert inner >= {"adapt_history", "chat_template", "tokenize", "detokenize"}


def test_the_document_has_real_request_schemas(scripted):
    document = scripted.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        assert "post" not in methods or "requestBody" in methods["post"] or "cancel" in path
    names = [
        each["operationId"] for methods in document["paths"].values() for each in methods.values()
    ]
    assert len(names) == len(set(names))
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    validator.validate({"messages": [user("Hi")], "tools": [TIDE]})
    assert not validator.is_valid({"messages": [user("Hi")], "temperature": 3})


@pytest.mark.parametrize("examples", [4, pytest.param(300, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(scripted, examples):
    schema = schemathesis.openapi.from_url(f"{scripted.url}/openapi.json")
    for operation in (each.ok() for each in schema.get_all_operations()):
        cases = operation.as_strategy()
        if operation.body:
            cases |= operation.as_strategy(generation_mode=GenerationMode.NEGATIVE)

        @settings(
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        )
        @given(cases)
        def check(case):
            if isinstance(case.body, dict):  # A made-up name would end every request at once.
                case.body["model"] = "m"
            reply = case.call()
            assert reply.status_code < 500, (case.path, case.body, reply.text)

        check()
