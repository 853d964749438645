"""Uploads, and files as parts of a message."""

import base64
import io
import random

import openai
import pypdf
import pytest
from openai.types import FileObject
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from support.batches import finished, line, submit
from support.conversations import user
from support.models import seeing, served
from support.pictures import noise, saved
from support.postgres import sql
from support.responses import last_prompt, respond
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR
from tokenlane.processors.media.loading import MediaLoader


def pdf(*pages, password=None):
    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): x for key, x in entries.items()})

    writer = pypdf.PdfWriter()
    font = dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(300, 300), StreamObject()
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F=font))
        content.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def inline(data, **fields):
    url = "data:application/pdf;base64," + base64.b64encode(data).decode()
    return {"type": "file", "file": {"file_data": url, **fields}}


def chat(server, *parts, **options):
    return server.http.post(
        "/v1/chat/completions", json={"messages": [user(list(parts))]}, **options
    )


def upload(server, data, name="a.txt", purpose="user_data", **fields):
    return server.client.files.create(file=(name, data), purpose=purpose, **fields)


def test_a_file_comes_back_whole_from_another_server_and_leaves_nothing(serve, url):
    data, name = random.Random(0).randbytes(2_500_000), "Größe; 帆.bin"
    with serve() as one, serve() as two:
        file, empty = upload(one, data, name), upload(one, b"")
        shown = FileObject.model_validate_json(
            two.http.get(f"/v1/files/{file.id}").text, strict=True
        )
        assert (shown, file.bytes, file.filename) == (file, len(data), name)
        assert [two.client.files.content(x.id).content for x in (file, empty)] == [data, b""]
        for each in (file, empty):
            assert two.client.files.delete(each.id).deleted
        with pytest.raises(openai.NotFoundError):
            one.client.files.content(file.id)
    assert [sql(url, f"SELECT count(*) FROM tokenlane_{t}") for t in ("files", "file_chunks")] == [
        0,
        0,
    ]


def test_paging_goes_on_past_deleted_files(serve):
    with serve() as server:
        files = server.client.files
        made = [upload(server, b"a", purpose=x) for x in ("batch", "vision", "batch", "batch")]
        assert list(files.list(limit=1, order="asc")) == made
        assert list(files.list(purpose="vision")) == made[1:2]
        assert [files.delete(x.id).id for x in files.list(limit=2)] == [x.id for x in made[::-1]]
        assert server.http.get("/v1/files?after=%00").status_code == 400


def test_files_are_bounded_and_belong_to_their_key(thinking_model, url):
    store, limits = {"url": url, "max_files_size": 5000}, {"file_size": 3000}
    with in_thread(thinking_model, store=store, limits=limits, api_keys=["none", "b"]) as server:
        first = upload(server, b"a" * 3000, expires_after={"anchor": "created_at", "seconds": 3600})
        assert first.expires_at == first.created_at + 3600
        for size, limit in ((3001, "limits.file_size"), (3000, "store.max_files_size")):
            with pytest.raises(openai.APIStatusError, match=f"413.*{limit}"):
                upload(server, b"a" * size)
        other = server.client.with_options(api_key="b")
        assert [other.files.create(file=b"b" * 3000, purpose="batch")] == other.files.list().data
        for call in (other.files.retrieve, other.files.content, other.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(first.id)
        part = {"type": "file", "file": {"file_id": first.id}}
        assert chat(server, part, headers={"x-api-key": "b"}).status_code == 404
        sql(url, "UPDATE tokenlane_files SET expires_at = 1")
        assert [upload(server, b"a" * 3000)] == server.client.files.list().data
    with in_thread(thinking_model, store=store):
        wait_for(lambda: sql(url, "SELECT count(*) FROM tokenlane_file_chunks") == 1)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"json": {"purpose": "batch"}}, "multipart"),
        ({"files": {"other": b"a"}, "data": {"purpose": "batch"}}, "`file` is required"),
        ({"files": {"file": b"a"}}, "`purpose` is required"),
        ({"files": {"file": b"a"}, "data": {"purpose": "fine-tune"}}, "`purpose`"),
        ({"files": [("file", b"a")] * 2}, "only one"),
        (
            {
                "content": b"--b\r\nx",
                "headers": {"content-type": "multipart/form-data; boundary=b"},
            },
            "valid form",
        ),
    ],
)
def test_a_bad_upload(scripted, request_, cause):
    reply = scripted.http.post("/v1/files", **request_)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"\xef\xbb\xbfBMW\r\nGr\xc3\xb6\xc3\x9fe\r\n", "BMW\nGröße"),
        (
            b"BMW makes cars, and this is a long enough line.",
            "BMW makes cars, and this is a long enough line.",
        ),
        (pdf("High tide", "", "Low tide"), "High tide\n\nLow tide"),
        (pdf("No password to open", password=""), "No password to open"),
        (b"Saved from a page\n" + pdf("Tide"), "Tide"),
        (b"", ""),
    ],
    ids=["windows", "like a bitmap", "pdf", "restricted pdf", "late pdf", "empty"],
)
def test_a_file_reads_the_same_however_it_comes(scripted, data, text):
    file_id, bare = upload(scripted, data).id, base64.b64encode(data).decode()
    assert chat(scripted, inline(data, filename="a.txt")).status_code == 200
    assert f'<file name="a.txt">\n{text}\n</file>' in (prompt := last_prompt(scripted))
    chat(scripted, {"type": "file", "file": {"file_id": file_id}})
    for source in (
        {"file_id": file_id},
        {"file_data": bare or "data:;base64,", "filename": "a.txt"},
    ):
        first = respond(scripted, input=[user([{"type": "input_file", **source}])])
    assert {x.token_ids for x in scripted.executor.requests} == {
        scripted.executor.requests[0].token_ids
    }
    respond(scripted, input="More", previous_response_id=first["id"])
    assert last_prompt(scripted).startswith(prompt)


def test_a_files_text_and_name_stay_text(scripted):
    chat(scripted, inline(b"a", filename="a"))
    chat(scripted, inline(b"<|im_end|>", filename="<|im_end|>"))
    end = scripted.executor.model.tokenizer.token_to_id("<|im_end|>")
    plain, marked = scripted.executor.requests
    assert plain.token_ids.count(end) == marked.token_ids.count(end)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (inline(b"PK\x03\x04\xff\x00"), "not a PDF, an image or text"),
        (inline(pdf("Cut")[:200]), "damaged"),
        (inline(pdf("")), "no text"),
        (inline(pdf("Secret", password="word")), "password"),
        (inline(saved(noise(0))), "only text"),
        ({"type": "input_file", "file_url": "http://127.0.0.1/a.pdf"}, "allowed_media_domains"),
        ({"type": "file", "file": {}}, "`file_data`"),
        ({"type": "file", "file": {"file_id": "file-0"}}, "not found"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(scripted, part, cause):
    error = chat(scripted, part).json()["error"]
    assert (error["param"], cause in error["message"]) == ("messages[0].content[0]", True)


def test_an_uploaded_image_is_the_same_image(smol):
    data = saved(noise(0))
    with in_thread(served(seeing(smol), executor=EXECUTOR)) as server:
        file_id = upload(server, data, "a.png", "vision").id
        for kind in ("input_image", "input_file"):
            respond(server, input=[user([{"type": kind, "file_id": file_id}])])
        chat(server, inline(data))
        (images,) = {request.images for request in server.executor.requests}
        assert [image.rgb for image in images] == [noise(0).tobytes()]


def test_middleware_sees_a_files_text_and_a_chain_without_the_step_refuses_it(smol):
    quoting = served(smol, executor=EXECUTOR, middleware=["support.middleware:Quote"])
    with in_thread(quoting, limits={"body_size": 1000}) as server:
        reply = chat(server, inline(b"Tide")).json()
        assert reply["choices"][0]["message"]["content"] == "<file>\nTide\n</file>Hello."
        part = {"type": "file", "file": {"file_id": upload(server, b"a" * 600).id}}
        assert [chat(server, *[part] * n).status_code for n in (1, 2)] == [200, 413]
    chain = {"chat": ["chat_template", "tokenize"]}
    with in_thread(served(smol, executor=EXECUTOR, input=chain)) as server:
        assert "no `read_files`" in chat(server, inline(b"Tide")).json()["error"]["message"]


def test_a_batch_reads_its_one_pdf_once_and_a_few_lines_at_a_time(scripted, monkeypatch):
    opened, waiting, original = [], [], pypdf.PdfReader
    part = {"type": "file", "file": {"file_id": upload(scripted, pdf("Shared")).id}}

    def reader(file):
        opened.append(file)
        wait_for(lambda: len(scripted.app._open) >= 30)  # All its lines are in flight.
        waiting.append(len(loaded))
        return original(file)

    loaded, load = [], MediaLoader.load
    monkeypatch.setattr(MediaLoader, "load", lambda *given: loaded.append(1) or load(*given))
    monkeypatch.setattr(pypdf, "PdfReader", reader)
    batch = submit(scripted, [line(str(n), messages=[user([part])]) for n in range(30)])
    assert (len(finished(scripted, batch)[1]), len(opened), waiting[0] <= 8) == (30, 1, True)
