"""The status page and the report, in a real browser."""

import base64
import io
import itertools
import json
import re
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace

import pytest
from PIL import Image

from gpu.plan.l2.policy import L2Scheme, L2Share, L2Window, SchemeResult
from gpu.plan.l2.verdict import decide, trial
from scripts.reference import DOCS
from service.cli.plan import plan_for_h100
from service.config.settings import Settings
from service.models.source import resolve_models
from service.page import write_report
from tests import photos
from tests.onnx_models import random_inputs, residual_network, save
from tests.servers import PAGED_INPUTS, convserve, serving, serving_paged, traffic, wait_for
from tests.service.tasks.test_images import encoded
from tests.task_models import TEXT, scene

pytestmark = pytest.mark.browser
on_the_cpu = pytest.mark.parametrize("task_server", ["cpu"], indirect=True)

MARKUP = '</script><img src=x onerror="document.title=1">&amp;$style'
DROP = """([box, data, name]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
  box.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
BROKEN_WORDS = r"""() => {
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const [range, broken] = [new Range(), []];
  while (texts.nextNode()) {
    for (const { 0: word, index } of texts.currentNode.data.matchAll(/[A-Za-z]+/g)) {
      range.setStart(texts.currentNode, index);
      range.setEnd(texts.currentNode, index + word.length);
      if (range.getClientRects().length > 1) broken.push(word);
    }
  }
  return broken;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (
        program := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("no Chromium is on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def expect(locator):
    """Playwright is imported late, so that the `gpu` tests can be collected without it."""
    from playwright.sync_api import expect

    return expect(locator)


@contextmanager
def opened(browser, url):
    """It must raise no error, break no rule of its own policy, and load nothing from elsewhere."""
    page, problems, requested = browser.new_page(), [], []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: "Failed to load" in message.text or problems.append(message.text))
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    yield page
    assert problems == []
    assert [address for address in requested if not address.startswith((url, "blob:", "data:"))] == []
    page.close()


def with_markup():
    model = residual_network()
    model.graph.node[0].name = MARKUP
    return model


def test_the_report_shows_each_buckets_layers_and_buffers_with_names_as_text(browser, tmp_path):
    path, report = save(with_markup(), tmp_path / "<b>net.onnx"), tmp_path / "plan.html"
    result = convserve("plan", path, "--for-h100", "--max-batch-size", "2", "--html", report, "--json")
    assert result.returncode == 0, result.stderr
    with opened(browser, report.as_uri()) as page:
        for program in json.loads(result.stdout)["programs"]:
            page.get_by_role("button", name=program["shape"]).click()
            kernels = [f"{step['provider']} {step['algorithm']}" for step in program["steps"]]
            expect(page.locator("#layers tbody code")).to_have_text(kernels)
            expect(page.locator("#arena .buffer")).to_have_count(len(program["layout"]))
        expect(page.locator("#layers")).to_contain_text(MARKUP)
        expect(page.locator("#memory")).to_contain_text("<b>net")
        expect(page.locator("img, #photo, #traffic")).to_have_count(0)
        assert page.title() == "convserve"
        terms, glossary = page.locator("#terms dt").all_text_contents(), (DOCS / "glossary.md").read_text()
        assert "arena" in terms
        assert [term for term in terms if f"| {term} |" not in glossary] == []


def test_the_report_shows_times_shares_and_what_each_size_of_the_l2_did(browser, tmp_path):
    settings = Settings(max_batch_size=1)
    sources = resolve_models([str(save(residual_network(), tmp_path / "net.onnx"))], settings)
    [(source, info)] = plan_for_h100(sources, settings).models
    results = tuple(
        SchemeResult(
            L2Scheme("weights", size << 20, (L2Share("net", L2Window(size << 20, 1.0)),)),
            tuple(trial("net", 1, cache, [100] * 10, [100 - size] * 10) for cache in ("warm", "swept")),
            final=size == 9,
        )
        for size in (3, 6, 9)
    )
    l2 = replace(
        decide(results, {"net": 0}),
        set_aside_bytes=9 << 20,
        max_set_aside_bytes=30 << 20,
        cache_bytes=50 << 20,
    )
    [program] = info.plan.programs
    times = (30.0, 10.0, *[0.0] * (len(program.steps) - 2))
    plan = replace(info.plan, l2=l2, profiles={program.shape: times})
    write_report(tmp_path / "plan.html", [(source, replace(info, plan=plan))], "a GPU")
    with opened(browser, (tmp_path / "plan.html").as_uri()) as page:
        expect(page.locator("#layers tbody tr").first).to_contain_text("30.075.0%")
        expect(page.locator("#cache")).to_contain_text("9 MiB of 50 MiB set aside")
        expect(page.locator("#pinning circle:not(.chosen)")).to_have_count(6)
        expect(page.locator("#pinning g:has(.chosen)").first).to_contain_text("9 MiB: 100 to 91 µs, +9%")


def test_the_live_page_follows_traffic_and_loads_and_classifies_a_dropped_photo(browser, tmp_path):
    save(model := residual_network(), tmp_path / "a net?" / "1" / "model.onnx")
    (tmp_path / "a net?" / "labels.txt").write_text("".join(f"{MARKUP} {index}\n" for index in range(10)))
    with (
        serving(tmp_path, "--model-control", "--device", "cpu") as server,
        opened(browser, server.url) as page,
    ):
        expect(page.get_by_role("status").first).to_have_text("ready")
        with traffic(lambda: server.infer("a net%3F", random_inputs(model)), 1) as answers:
            expect(page.locator("#traffic .tiles b").nth(1)).to_contain_text(" ms")
            expect(page.locator("#traffic .tiles b").first).not_to_have_text("0")
        expect(page.locator("#traffic h2")).to_contain_text(f"{len(answers):,} answered, 0 not")

        photo = photos.CAT.read_bytes()
        [best, *_] = server.http.post("/v2/models/a net%3F/image", content=photo).json()["predictions"]
        page.evaluate(DROP, [page.query_selector(".drop"), base64.b64encode(photo).decode(), "cat.png"])
        expect(page.locator(".guess").first).to_have_text(f"{best['label']}{100 * best['score']:.1f}%")
        page.set_input_files(".drop input", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"text"})
        expect(page.locator("#photo .bad")).to_contain_text("image")

        save(model, tmp_path / "second" / "1" / "model.onnx")
        server.change("load", "second")
        expect(page.locator("#tabs button")).to_have_text(["a net?/1", "second/1"])
        expect(page.locator("#cache")).to_contain_text("no model runs on a GPU: --device is cpu")
        server.process.terminate()
        expect(page.locator("#state")).to_contain_text("does not answer; what is shown is from")
        expect(page.locator("#traffic")).to_have_text("Trafficunknown")


def choose(page, model, data, name="photo.png"):
    page.get_by_role("button", name=model, exact=True).click()
    page.set_input_files(".drop input", {"name": name, "mimeType": "image/png", "buffer": data})


def colour_at(locator, x, y):
    """What is on the screen at these fractions of an element."""
    shot = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
    return shot.getpixel((int(x * shot.width), int(y * shot.height)))


@on_the_cpu
def test_each_tasks_result_is_drawn(browser, task_server):
    photo = encoded(scene())
    with opened(browser, task_server.url) as page:
        figure = page.locator(".figure")
        choose(page, "pose", photo)
        expect(page.locator(".figure text")).to_have_text(["tile", "brick"])
        expect(page.locator(".figure circle")).to_have_count(2)
        frame, box = figure.bounding_box(), page.locator(".box").last.bounding_box()
        corner = [(box["x"] - frame["x"]) / frame["width"], (box["y"] - frame["y"]) / frame["height"]]
        assert corner == pytest.approx([0.25, 0.25], abs=0.02)

        choose(page, "instances", photo)
        expect(page.locator(".mask")).to_have_count(2)
        wait_for(lambda: colour_at(figure, 0.6, 0.6) not in ((255, 0, 0), (237, 240, 244)), 10)
        assert colour_at(figure, 0.9, 0.9) == (0, 0, 255)

        choose(page, "segmenter", photo)
        expect(page.locator(".guess")).to_have_text(
            [re.compile(r"brick7[45]\.\d%"), re.compile(r"tile2[45]\.\d%")]
        )
        assert colour_at(figure, 0.9, 0.9) != (0, 0, 255)

        choose(page, "upscaler", photo)
        expect(page.locator("#photo output")).to_have_text("320×160 to 640×320")
        assert colour_at(page.locator(".made"), 0.5, 0.5) == (255, 0, 0)

        choose(page, "reader", photo)
        expect(page.locator("#photo q")).to_have_text(TEXT)
        choose(page, "by-name", encoded(Image.new("RGB", (9, 9), "red")))
        expect(page.locator("#photo output")).to_contain_text("3 numbers 1, ")
        page.get_by_role("button", name="bare").click()
        expect(page.locator("#photo")).to_contain_text("--task")


@on_the_cpu
def test_the_same_file_may_be_chosen_twice(browser, task_server):
    with opened(browser, task_server.url) as page:
        page.get_by_role("button", name="v8").click()
        for _ in range(2):
            with page.expect_response("**/predict"):
                page.set_input_files(".drop input", photos.CAT)
            assert page.locator(".drop input").input_value() == ""


@on_the_cpu
def test_failing_traffic_shows_and_no_word_breaks_on_a_phone(browser, task_server):
    with opened(browser, task_server.url) as page:
        page.set_viewport_size({"width": 320, "height": 700})
        choose(page, "v8", encoded(scene()))
        with traffic(lambda: task_server.http.post("/v2/models/v8/predict", content=b"text"), 1):
            expect(page.locator("#errors")).to_have_class("bad")
        expect(page.locator("#traffic h2")).to_contain_text("invalid)")
        assert page.evaluate(BROKEN_WORDS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 320


@on_the_cpu
def test_a_latency_past_the_last_bucket_is_worded(browser, task_server):
    def slower(route):
        reading = route.fetch().json()
        count = next(counts)
        for model in reading["models"]:
            model["request_seconds_bucket"]["+Inf"] += count
            model["request_seconds_count"] += count
            model["request_seconds_sum"] += 12 * count
        route.fulfill(json=reading)

    counts = itertools.count()
    with opened(browser, task_server.url) as page:
        page.route("**/status/traffic", slower)
        expect(page.locator("#traffic .tiles")).to_contain_text(
            "12 smean latencyover 10 s99% within", timeout=9000
        )
        page.unroute_all(behavior="wait")


def test_a_frozen_server_and_a_revoked_key_are_named_within_seconds(browser, tmp_path):
    (keys := tmp_path / "keys").write_text("sesame")
    with serving(
        save(residual_network(), tmp_path / "net.onnx"), "--device", "cpu", "--api-key-file", keys
    ) as server:
        page = browser.new_page(http_credentials={"username": "", "password": "sesame"})
        page.goto(server.url)
        expect(state := page.locator("#state")).to_have_text("ready")
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(state).to_contain_text("does not answer", timeout=6000)
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(state).to_have_text("ready")
        keys.write_text("another")
        server.process.send_signal(signal.SIGHUP)
        expect(state).to_contain_text("the key is no longer accepted")
        page.close()


@on_the_cpu
def test_the_api_page_lists_the_routes_with_nothing_from_elsewhere(browser, task_server):
    with opened(browser, task_server.url) as page:
        page.get_by_role("link", name="API").click()
        expect(page.locator('[data-path="/v2/models/{model}/predict"]')).to_be_visible()


def test_the_page_follows_whose_weights_are_resident(browser, tmp_path):
    with serving_paged(tmp_path) as server, opened(browser, server.url) as page:
        for page_ins, name in enumerate("ab", 1):
            assert server.infer(name, PAGED_INPUTS).status_code == 200
            expect(page.locator("#paging")).to_contain_text(
                f"1 of 2 models are resident, after {page_ins} page-ins"
            )
            expect(page.locator("#memory .legend span").first).to_contain_text(f"{name} ")
        expect(page.locator("#traffic")).to_contain_text("evicted, after 1 page-ins")
