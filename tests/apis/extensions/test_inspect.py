"""The explain route, and the page in a real browser."""

import json
import shlex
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
    change = {"path": "messages[0].role", "before": "developer", "after": "system"}
    marked = [["removed", "developer"], ["added", "system"]]
    assert changes["adapt_history"] == [change | {"diff": marked}]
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


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or missing("Chromium")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, scripted):
    with browser.new_page() as page:
        page.goto(f"{scripted.url}/inspect")
        expect(page.locator("#model")).to_have_value("m")
        yield page


def run(page, text):
    page.click("#request")
    page.keyboard.press("Control+a")
    page.keyboard.type(text)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#request")).to_have_value(text)


def test_the_page(page, scripted):
    call = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}\n</tool_call>'
    scripted.executor.script = [raw := f"<think>Hmm.</think><b>Wait.</b>\n{call}"]
    run(page, json.dumps(BODY))
    expect(page.locator("#status")).to_contain_text("tool_calls")
    shown = [page.text_content(f"#{name}") for name in ("raw", "reasoning", "content", "calls")]
    assert shown == [raw + "<|im_end|>", "Hmm.", "<b>Wait.</b>", 'lookup_tide {"harbor": "Osk"}\n']
    assert MARKUP in page.text_content("#prompt")
    assert page.locator("#prompt .control").all_text_contents().count("<|im_end|>") == 3
    assert page.locator("main img, main b").count() == 0
    assert page.text_content("#constrained") == "a grammar"
    run(page, '{"messages": 1}')
    expect(page.locator("#error")).to_contain_text("Invalid `messages`")
    assert page.text_content("#constrained") == ""


def test_the_page_says_how_it_read_the_text(page, scripted):
    scripted.executor.script = ["Hi."]
    run(page, "Two\nlines")
    expect(page.locator("#status")).to_contain_text("Finished")
    expect(page.locator("#notes")).to_contain_text("Read as a user message")
    assert "Two\nlines" in page.text_content("#prompt")
    run(page, json.dumps({"messages": [user("a")], "model": "gpt", "n": 3, "seed": 2**62 + 1}))
    expect(page.locator("#notes li")).to_contain_text(["request body", "n is 3", "gpt is not"])
    expect(page.locator("#status")).to_contain_text("Finished")
    assert scripted.executor.requests[-1].seed == 2**62 + 1
    run(page, '{"messages": [}')
    expect(page.locator("#error")).to_contain_text("is not JSON")


def test_a_narrow_window_follows_the_output_and_keeps_stop_in_view(page, scripted):
    page.set_viewport_size({"width": 380, "height": 640})
    scripted.executor.script = ["<think></think>" + "line\n" * 200 + "end"]
    run(page, "Go")
    expect(page.locator("#status")).to_contain_text("Finished")
    for name in ("#stop", "#content"):
        expect(page.locator(name)).to_be_in_viewport(ratio=1)
    hidden = "pane => pane.scrollHeight - pane.scrollTop - pane.clientHeight"
    assert page.locator("#content").evaluate(hidden) < 2


def test_the_home_page_has_a_request_that_works_and_links(page, scripted):
    scripted.executor.script = ["Hi."]
    page.goto(scripted.url)
    assert page.locator("h2").all_text_contents() == ["m"]
    words = shlex.split(page.text_content("pre").replace("\\\n", ""))
    assert scripted.http.post(words[1], content=words[-1]).json()["model"] == "m"
    for link in page.locator("nav a").all():
        assert scripted.http.get(link.get_attribute("href")).status_code == 200
    page.click("text=Inspector")
    expect(page).to_have_title("Tokenlane inspector")
    far = scripted.http.get("/", headers={"host": "<b>"}).text
    assert "/inspect" not in far and "<b>" not in far
