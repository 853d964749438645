"""The explain route, and the page in a real browser."""

import json
import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.conversations import TIDE, user
from support.models import served
from support.responses import respond
from support.servers import in_thread, missing, wait_for
from support.steered import EXECUTOR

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


def test_explain_takes_each_apis_body(scripted):
    first = respond(scripted, input="Earlier")
    bodies = [{"input": "a", "instructions": "Earlier"}, {"prompt": "Earlier"}]
    for body in (*bodies, {"input": "a", "previous_response_id": first["id"]}):
        assert "Earlier" in scripted.http.post("/explain", json=body).json()["prompt"]


def kept(server, count, **headers):
    def listed():
        data = server.http.get("/inspect/requests", headers=headers).json()["data"]
        return len(data) == count and [data]

    return wait_for(listed)[0]


def test_nothing_is_kept_unless_the_operator_asks(scripted):
    scripted.http.post("/v1/chat/completions", json=BODY)
    assert scripted.http.get("/inspect/requests").json() == {"kept": 0, "data": []}


def test_recent_requests_are_bounded_and_a_key_sees_only_its_own(thinking_model):
    ana, bo = {"x-api-key": "ana"}, {"x-api-key": "bo"}
    with in_thread(thinking_model, inspect_requests=3, api_keys=["ana", "bo"]) as server:
        for n in range(3):
            server.http.post("/v1/completions", json={"prompt": f"Ana {n}"}, headers=ana)
        server.http.post("/v1/responses", json={"input": 1}, headers=bo)
        (refused,) = kept(server, 1, **bo)
        assert (refused["route"], refused["status"]) == ("/v1/responses", 400)
        newest, _ = kept(server, 2, **ana)
        path = f"/inspect/requests/{newest['key']}"
        assert server.http.get(path, headers=ana).json()["generations"][0]["prompt"] == "Ana 2"
        assert [server.http.get(path, headers=x).status_code for x in (bo, {})] == [404, 401]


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


def test_a_clients_request_opens_and_is_edited_and_replayed(browser, thinking_model):
    middleware, chain = ["support.middleware:Does"], {"chat": ["normalize_unicode", "default"]}
    model = served(thinking_model.info, executor=EXECUTOR, middleware=middleware, input=chain)
    model.executor.earlier_scripts = [["<think>First.</think>One."], ["<think>Next.</think>Two."]]
    text = "Same words. " * 40 + "cafe\u0301" + " More words." * 40 + MARKUP
    with in_thread(model, inspect_requests=5) as server, browser.new_page() as page:
        page.goto(f"{server.url}/inspect")
        respond(server, input=text, do="twice", stream=True)
        page.click("#recent button:has-text('/v1/responses')")
        expect(page.locator("#content")).to_have_text("One.Two.")
        expect(page.locator("#reasoning")).to_have_text("First.Next.")
        page.focus("#generation")
        page.keyboard.press("ArrowDown")
        expect(page.locator("#reasoning")).to_have_text("First.")
        expect(page.locator("#timings")).to_contain_text("first token: at")

        diff = page.locator("#steps .diff").first
        assert diff.locator("ins").all_text_contents() == ["café"]
        assert diff.locator(".fold").count() == 2 and diff.text_content().count("Same") < 5
        diff.locator(".fold").first.click()
        assert diff.text_content().count("Same") == 40
        assert page.locator("main img").count() == 0

        model.executor.script = ["<think>Again.</think>Three."]
        page.click("#request")
        page.keyboard.press("Control+End")
        page.keyboard.press("Backspace")
        page.keyboard.type(', "instructions": "Edited", "do": "cite"}')
        page.click("#run")
        expect(page.locator("#status")).to_contain_text("Finished")
        expect(page.locator("#reasoning")).to_have_text("Again.")
        expect(page.locator("#prompt")).to_contain_text("Edited")
        expect(page.locator("#other")).to_contain_text("example.com/a")

        server.http.post("/tokenize", json={"prompt": "one two"})
        page.focus("#recent button:has-text('/tokenize')")
        page.keyboard.press("Enter")
        expect(page.locator("#route")).to_have_value("/tokenize")
        page.click("#run")
        expect(page.locator("#content")).to_contain_text('"count":2')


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
