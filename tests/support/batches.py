"""Batches through the SDK, with its strict types."""

import json

from openai.types import Batch

from support.conversations import user
from support.servers import wait_for

CHAT = "/v1/chat/completions"


def line(custom_id, url=CHAT, **body):
    body = body or {"messages": [user(f"Question {custom_id}")]}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def submit(server, lines, endpoint=CHAT, **fields):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = server.client.files.create(file=("in.jsonl", data), purpose="batch")
    fields = {"completion_window": "24h"} | fields
    return server.client.batches.create(input_file_id=file.id, endpoint=endpoint, **fields)


def retrieve(server, batch):
    reply = server.client.batches.with_raw_response.retrieve(batch.id)
    return Batch.model_validate_json(reply.text, strict=True)


def finished(server, batch, status="completed"):
    """The batch, its results and its errors."""
    wait_for(lambda: retrieve(server, batch).status in ("completed", "cancelled", "expired"), 60)
    batch = retrieve(server, batch)
    results, errors = (
        [json.loads(x) for x in server.client.files.content(file).text.splitlines()] if file else []
        for file in (batch.output_file_id, batch.error_file_id)
    )
    counts = batch.request_counts
    assert (batch.status, counts.completed, counts.failed) == (status, len(results), len(errors))
    assert counts.total == len(results) + len(errors)
    return batch, results, errors


def ids(results):
    return [result["custom_id"] for result in results]
