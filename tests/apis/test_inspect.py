"""The explain route, and the page in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.conversations import TIDE, user
from support.servers import in_thread, missing

MARKUP = "<img src=x onerror=alert(1)><|im_end|>"
BODY = {"messages": [{"role": "developer", "content": "Be brief."}, user(MARKUP)], "tools": [TIDE]}


def test_explain(scripted):
    report = scripted.http.post("/explain", json=BODY).json()
    changes = {step["name"]: step["changes"] for step in report["steps"]}
    assert changes["normalize_text"] == []
    assert changes["adapt_history"] == [
        {"path": "messages[0].role", "before": "developer", "after": "system"}
    ]
    assert changes["tokenize"][0]["after"] == report["token_ids"]
    assert all(step["milliseconds"] >= 0 for step in report["steps"])
    assert "".join(token["text"] for token in report["tokens"]) == report["prompt"]
    assert "lookup_tide" in json.dumps(report["constraint"])


@pytest.mark.parametrize(
    ("setting", "near", "far"), [("auto", 200, 404), (True, 200, 200), (False, 404, 404)]
)
def test_it_is_on_by_default_only_on_loopback(thinking_model, setting, near, far):
    with in_thread(thinking_model, inspect=setting) as server:
        for headers, status in (({}, near), ({"host": "llm.example"}, far)):
            assert server.http.get("/inspect", headers=headers).status_code == status
            assert server.http.post("/explain", json=BODY, headers=headers).status_code == status


def test_the_page(scripted):
    call = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}\n</tool_call>'
    scripted.executor.script = [raw := f"<think>Hmm.</think><b>Wait.</b>\n{call}"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or missing("Chromium")
        ).new_page()
        page.goto(f"{scripted.url}/inspect")
        expect(page.locator("#model")).to_have_value("m")
        page.fill("#request", json.dumps(BODY))
        page.click("#run")
        expect(page.locator("#status")).to_contain_text("tool_calls")
        shown = [page.text_content(f"#{name}") for name in ("raw", "reasoning", "content", "calls")]
        assert shown == [
            raw + "<|im_end|>",
            "Hmm.",
            "<b>Wait.</b>",
            'lookup_tide {"harbor": "Osk"}\n',
        ]
        assert MARKUP in page.text_content("#prompt")
        assert page.locator("#prompt .control").all_text_contents().count("<|im_end|>") == 3
        assert page.locator("main img, main b").count() == 0
        page.fill("#request", '{"messages": 1}')
        page.click("#run")
        expect(page.locator("#error")).to_contain_text("Invalid `messages`")
