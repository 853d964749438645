"""Decoding, fetching and placing pictures. Fetches go only to servers started here, on loopback."""

import base64
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from support.conversations import assistant, call, result, system, user
from support.models import prepare, seeing, served
from support.pictures import data_url, noise, part, saved, text
from support.shared import template_source
from support.steered import EXECUTOR
from tokenlane import InputProcessor, RequestError
from tokenlane.deployment import InputChains, ModelConfig
from tokenlane.processors.images.decoding import decode_image
from tokenlane.processors.media.fetching import AddressPolicy
from tokenlane.wiring import build_model

RED, WHITE = (255, 0, 0), (255, 255, 255)
PNG = saved(noise(0))
ENCODED = base64.b64encode(PNG).decode()


@pytest.fixture(scope="module")
def info(smol):
    return seeing(smol)


@pytest.fixture(scope="module")
def load(info):
    def loading(url, count=1, **options):
        chain = [{"decode_images": options}, "chat_template", "tokenize"]
        model = served(info, executor=EXECUTOR, input={"chat": chain})
        return prepare(model, [user([text("See:"), *[part(url)] * count])]).images[0]

    return loading


def refusal(load, url, **options):
    with pytest.raises(RequestError) as caught:
        load(url, **options)
    assert (caught.value.status, caught.value.param) == (400, "messages[0].content[1]")
    return str(caught.value)


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("picture", "kind", "options", "colour"),
    [
        *(
            (plain("RGB", RED), kind, {}, RED)
            for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
        ),
        (plain("RGB", RED), "GIF", {"save_all": True, "append_images": [plain("RGB", WHITE)]}, RED),
        (plain("RGBA", (*RED, 0)), "PNG", {}, WHITE),
        (plain("RGBA", (0, 0, 0, 128)), "WEBP", {"lossless": True}, (127, 127, 127)),
        (plain("LA", (0, 0)), "PNG", {}, WHITE),
        (plain("P", 0), "PNG", {"transparency": 0}, WHITE),
        (plain("L", 9), "PNG", {"transparency": 9}, WHITE),
        (plain("RGB", RED), "PNG", {"transparency": RED}, WHITE),
        (plain("CMYK", (0, 255, 255, 0)), "JPEG", {}, RED),
        (plain("1", 1), "PNG", {}, WHITE),
        *((plain("I;16", 16448), kind, {}, (64, 64, 64)) for kind in ("PNG", "TIFF")),
    ],
)
def test_pictures_as_people_save_them(load, picture, kind, options, colour):
    assert tuple(load(data_url(picture, kind, **options)).rgb[:3]) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_exif_rotation(load, kind):
    (exif := Image.Exif())[0x0112] = 6
    image = load(data_url(noise(0, (30, 20)), kind, exif=exif))
    assert (image.width, image.height) == (20, 30)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;charset=utf-8;base64,{ENCODED}",
        f" DATA:image/jpeg;BASE64,{ENCODED.rstrip('=')}",
        "data:;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().replace("=", "%3D"),
    ],
)
def test_data_urls_as_people_write_them(load, url):
    assert load(url).rgb == noise(0).tobytes()


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("data:image/png;base64", {}, "no payload"),
        ("data:image/png;base64,", {}, "no payload"),
        ("data:image/png;base64,aGVsbG8=", {}, "not an image"),
        (f"data:image/png;base64,{ENCODED[:400]}", {}, "damaged"),
        (ENCODED, {}, "data:"),
        (data_url(noise(0)), {"max_pixels": 1000}, "max_pixels"),
        (data_url(noise(0)), {"max_bytes": 1000}, "max_bytes"),
        (data_url(noise(0)), {"max_images": 2, "count": 3}, "max_images"),
    ],
    ids=range(8),
)
def test_broken_and_oversized_pictures(load, url, options, message):
    assert message in refusal(load, url, **options)


def test_files_only_under_the_allowed_folder(load, tmp_path):
    (folder := tmp_path / "my pictures").mkdir()
    for file in (folder / "a.png", tmp_path / "secret.png"):
        file.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    assert load((folder / "a.png").as_uri(), allowed_local_media_path=str(folder)).width == 40
    assert "allowed_local_media_path" in refusal(load, (folder / "a.png").as_uri())
    for name in ("link.png", "../secret.png", "missing.png", "%00"):
        message = refusal(load, f"{folder.as_uri()}/{name}", allowed_local_media_path=str(folder))
        assert "allowed_local_media_path" in message


def test_the_address_policy():
    policy = AddressPolicy(["Pics.example", "*.cdn.example", "10.1.0.0/16"])
    assert all(map(policy.allows_host, ["pics.example.", "a.cdn.example", "10.1.2.3"]))
    assert not any(map(policy.allows_host, ["evilpics.example", "xcdn.example", "10.2.0.1", ""]))
    assert all(map(policy.allows_address, ["93.184.216.34", "10.1.2.3", "2606:4700::1"]))
    private = [
        "127.0.0.1",
        "10.2.0.1",
        "169.254.0.7",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "fe80::1",
    ]
    disguised = ["::ffff:127.0.0.1", "64:ff9b::7f00:1", "2002:7f00:1::", "fec0::1"]
    assert not any(map(AddressPolicy(["*"]).allows_address, private + disguised))


@pytest.fixture
def site():
    """Answers on 127.0.0.1, and notes the Host header of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.hosts.append(self.headers["Host"])
            target = self.path.partition("/to/")[2] or (self.path if self.path == "/loop" else "")
            self.send_response(302 if target else 200)
            self.send_header("Location", target)
            self.end_headers()
            for _ in range(20 if self.path == "/slow" else 0):
                self.wfile.write(b".")
                time.sleep(0.05)
            self.wfile.write(PNG)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hosts, server.handle_error = [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_fetching(load, site):
    numeric, named = (f"http://{host}:{site.server_port}" for host in ("127.0.0.1", "localhost"))
    for domains in ([], ["*"], ["other.example"]):
        for url in (numeric, named):
            assert "allowed_media_domains" in refusal(load, url, allowed_media_domains=domains)
    assert not site.hosts
    assert load(f"{named}/to/{numeric}/a", allowed_media_domains=["localhost"]).width == 40
    assert site.hosts == [url.removeprefix("http://") for url in (named, numeric)]
    allowed = {"allowed_media_domains": ["127.0.0.1"]}
    assert "allowed_media_domains" in refusal(load, f"{numeric}/to/{named}/a", **allowed)
    assert "redirects" in refusal(load, f"{numeric}/loop", **allowed)
    assert "max_bytes" in refusal(load, numeric, max_bytes=100, **allowed)
    assert "fetch_seconds" in refusal(load, f"{numeric}/slow", fetch_seconds=0.3, **allowed)


def test_an_async_processor_may_count_a_picture_that_must_be_fetched(info, site):
    class Counting(InputProcessor):
        async def process(self, request):
            request.state["count"] = self.count_tokens(request)

    allowed = {"decode_images": {"allowed_media_domains": ["127.0.0.1"]}}
    chat = InputChains(chat=[Counting, allowed, "chat_template", "tokenize"])
    model = build_model(ModelConfig(source="m", executor=EXECUTOR, input=chat), info)
    request = prepare(model, [user([part(f"http://127.0.0.1:{site.server_port}")])])
    assert request.state["count"] == len(request.token_ids)


def test_each_image_keeps_its_place_and_a_typed_placeholder_stays_text(info):
    messages = [user([text("<image> a"), part(noise(1)), text("b"), text("c"), part(noise(2))])]
    request = prepare(served(info, executor=EXECUTOR), messages)
    assert str(request.prompt) == "[user]<image> a<image>b\nc<image>"
    assert request.token_ids.count(info.image_token_id) == 2
    assert [image.rgb for image in request.images] == [noise(seed).tobytes() for seed in (1, 2)]


@pytest.mark.parametrize("name", ["gemma3", "idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_images_in_any_turn_reach_the_prompt(smol, name):
    model = served(seeing(smol, template_source(name)), executor=EXECUTOR)
    shown = [[text(f"mark{seed}"), part(noise(seed))] for seed in range(4)]
    turn = assistant(shown[2], tool_calls=[call()])
    request = prepare(model, [system(shown[0]), user(shown[1]), turn, result(shown[3])])
    # One that the template cannot show in its turn moves behind the tool result.
    assert sorted(x.rgb for x in request.images) == sorted(
        noise(seed).tobytes() for seed in range(4)
    )
    assert all(f"mark{seed}" in str(request.prompt) for seed in range(4))


def test_a_text_only_model_refuses_images(smol):
    for chain in (None, ["decode_images", "chat_template", "tokenize"]):
        with pytest.raises(RequestError, match=r"content\[0\].*only text"):
            prepare(served(smol, input={"chat": chain}), [user([part(noise(0))])])


@pytest.mark.parametrize(
    ("depth", "colour", "pixel", "key"),
    [(2, 0, "40", "0001"), (4, 0, "50", "0005"), (16, 2, "800010001000", "800010001000")],
)
def test_a_pngs_transparent_colour_at_any_depth(depth, colour, pixel, key):
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", 1, 1, depth, colour),
        b"tRNS" + bytes.fromhex(key),
        b"IDAT" + zlib.compress(bytes.fromhex("00" + pixel)),
        b"IEND",
    ]
    body = b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    assert decode_image(b"\x89PNG\r\n\x1a\n" + body, 10).rgb == b"\xff" * 3
