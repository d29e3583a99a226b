"""The report and the live page, in headless Chromium."""

import shutil
import subprocess
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import report
from harness.reporting.playback import Playback
from harness.runs.directory import RunDirectory
from harness.runs.trial_directory import Change
from tests.reporting.runs import make_run, row, write_rows
from tests.reporting.watching import watching
from tests.support import USERS_ENVIRONMENT, command, write

HOSTILE = "<img src=x onerror=alert(1)>%{y}</script>"
FIRST = "document.querySelector('.plot')"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "These tests need Chromium: apt install chromium"
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback])


@contextmanager
def opened(browser, url, width=1366):
    """A page that must log nothing, open no dialog, and ask no other address for anything."""
    page, problems = browser.new_page(viewport={"width": width, "height": 900}), []
    page.set_default_timeout(120_000)
    allowed = url.partition("?")[0], "data:", "blob:"
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(allowed) or problems.append(r.url))
    try:
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        yield page
    finally:
        page.close()
    assert not problems


def until(page, condition):
    """The page's security policy forbids the `eval` of Playwright's own way to wait."""
    for _ in range(1200):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"Never true: {condition}")


def place_of(page, steps, score):
    page.locator(".plot").first.scroll_into_view_if_needed()
    box = page.locator(".nsewdrag").first.bounding_box()
    (left, right), (low, high) = (page.evaluate(f"{FIRST}.layout.{a}axis.range") for a in "xy")
    return (
        box["x"] + box["width"] * (steps - left) / (right - left),
        box["y"] + box["height"] * (high - score) / (high - low),
    )


def zoom(page, start, end):
    page.mouse.move(*place_of(page, *start))
    page.mouse.down()
    page.mouse.move(*place_of(page, *end), steps=5)
    page.mouse.up()
    until(page, f"{FIRST}.layout.xaxis.range[0] > 0")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    scores = {HOSTILE: [80, 90, 100], "plain": [10, 20, 30]}
    text = {"tags": [HOSTILE], "notes": HOSTILE}
    run = make_run(tmp_path_factory.mktemp("run"), "a", scores, iterations=10, **text)
    rows = [row(n, 3.0 * n, trial_id=str(n > 2), curriculum_stage=int(n > 4)) for n in range(1, 11)]
    write_rows(run, rows, "trial_005").write_changes([Change(7, 1)])
    Playback("trial_000", 10, {"score": (5, 1)}, 100).write(run)
    report(run)
    return (run / "report.html").as_uri()


def test_hover_zoom_hide_and_any_metric(browser, written):
    with opened(browser, written) as page:
        first = page.locator("figure").first
        names = [
            f"1. env.args.x={HOSTILE}",
            "2. env.args.x=plain",
            "Random policy on the task of #1",
        ]
        expect(first.locator(".legendtext")).to_have_text(names)
        marks = ["Resumed", "Stage 1", "Task changed"]
        expect(first.locator(".annotation-text")).to_have_text(marks)
        page.mouse.move(*place_of(page, 50, 45))
        expect(first.locator(".hovertext")).to_have_text(f"{names[0]}45 at 50 steps")

        zoom(page, (30, 70), (60, 20))
        assert page.evaluate(f"{FIRST}.layout.xaxis.range") == pytest.approx([30, 60], abs=1)

        first.locator(".legendtoggle").first.click()
        by_time = page.locator("figure[data-axis=seconds] .scatterlayer .trace")
        by_time.first.scroll_into_view_if_needed()
        expect(by_time).to_have_count(4)
        assert page.evaluate(f"{FIRST}.layout.xaxis.range") == pytest.approx([30, 60], abs=1)

        last = page.locator("figure").last
        page.select_option("[name=metric]", "policies/<i>/entropy")
        expect(last.locator(".ytitle")).to_have_text("policies/<i>/entropy")
        drawn = last.locator(".plot").evaluate("plot => plot.data.at(-1).y")
        assert drawn == pytest.approx([1 / n for n in range(1, 11)])


def test_a_figure_saves_as_svg_and_pdf_and_the_page_fits_a_phone(browser, written):
    with opened(browser, written, width=390) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        entropy = page.locator("figure[data-label=Entropy]")
        with page.expect_download() as download:
            entropy.get_by_text("SVG").click()
        assert download.value.suggested_filename == "entropy-by-steps.svg"
        texts = list(ElementTree.parse(download.value.path()).getroot().itertext())
        assert f"1. env.args.x={HOSTILE}" in texts
        page.evaluate("window.print = () => document.body.dataset.printing = ''; 0")
        entropy.get_by_text("PDF").click()
        page.wait_for_selector("body[data-printing]")
        pdf = page.pdf(prefer_css_page_size=True)
        assert b"/Count 1\n" in pdf and b"/MediaBox [0 0 480 360]" in pdf


def test_an_update_keeps_the_zoom_and_the_choice_of_runs(browser, tmp_path):
    run = make_run(tmp_path / "a", "a", {1: [100]}, "running", iterations=10)
    make_run(tmp_path / "<b>", "b", {1: [50]}, iterations=10)
    with (
        RunDirectory(run).held(),
        watching(tmp_path, "--new-token") as url,
        opened(browser, url) as page,
    ):
        assert "token" in url and "token" not in page.url
        zoom(page, (30, 70), (60, 20))
        RunDirectory(run).trial("trial_000").append(row(11, 110.0))
        until(page, f"{FIRST}.data.some(each => each.x.length == 11)")
        assert page.evaluate(f"{FIRST}.layout.xaxis.range") == pytest.approx([30, 60], abs=1)
        page.get_by_label("a/run").uncheck()
        expect(page.locator("figure").first.locator(".legendtext")).to_have_text(
            ["1. env.args.x=1", "First score"]
        )
        page.reload()
        expect(page.get_by_label("<b>/run")).to_be_checked()
        expect(page.get_by_label("a/run")).not_to_be_checked()


@pytest.mark.ray
def test_a_real_run_appears_advances_and_ends(browser, tmp_path):
    (tmp_path / "runs").mkdir()
    settings = {"env": {"source": "CartPole-v1"}, "stop": {"iterations": 10_000}}
    settings |= {"training": {"train_batch_size": 500}, "resources": {"env_runners": 0}}
    settings["report"] = {"play": False}
    line = command("train", write(tmp_path, settings), "--out", tmp_path / "runs/live")
    with watching(tmp_path / "runs") as url, opened(browser, url) as page:
        expect(page.locator("#list")).to_contain_text("no run here yet")
        with subprocess.Popen(line, env=USERS_ENVIRONMENT, stdout=subprocess.DEVNULL) as training:
            try:
                points = f"({FIRST}?.data?.find(each => each.name)?.x.length ?? 0)"
                until(page, f"{points} > 1")
                until(page, f"{points} > {page.evaluate(points)}")
                expect(page.locator("#list")).to_contain_text("none: on the CPU")
            finally:
                training.terminate()
        expect(page.locator("#list")).to_contain_text("interrupted")
