"""The HTML page in a real browser. Every test also fails on a console error or a request for another file."""

import shutil
import sys

import pytest
from distributed import record_ranks
from harness import ROOT, execute, gradblame, launcher, record
from playwright.sync_api import expect, sync_playwright
from shown_runs import HOSTILE_NAMES, RUNS, line_of, shown_run
from step_numbers import SPIKY
from two_runs import diff, record_both

pytestmark = pytest.mark.xdist_group("shown")

MANY_PARAMETERS = """
model = DDP(nn.Sequential(*(mlp() for _ in range(500))))
model.module[250].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
model(batch()).sum().backward()
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-sandbox"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a copy of a page, away from its trace."""
    troubles = []

    def open_page(source, fragment="", **options):
        source = shown_run(source).folder / "gradblame-out/report.html" if isinstance(source, str) else source
        address = shutil.copy(source, tmp_path / "sent.html").as_uri()
        page = browser.new_page(**options)
        page.on("console", lambda message: message.type in ("error", "warning") and troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("request", lambda request: request.url.startswith((address, "data:")) or troubles.append(request.url))
        page.goto(address + fragment)
        page.wait_for_selector("html[data-ready]")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert troubles == []


def open_all_folds(page):
    for _ in range(3):
        page.evaluate("document.querySelectorAll('details').forEach((fold) => { fold.open = true; })")
        page.wait_for_timeout(50)


@pytest.mark.parametrize("name", RUNS)
def test_every_page_has_its_sections(visit, name):
    page = visit(name)
    open_all_folds(page)
    expect(page.locator("article.finding")).to_have_count(len(shown_run(name).report()["findings"]))
    for part in (".graph .box", "table.tree tbody tr", "svg.map", "table.timeline .moment", "table.ranks tbody tr"):
        expect(page.locator(f"{part}:visible").first).to_be_visible()


def test_a_link_leads_to_the_finding_with_its_source_and_fix(visit):
    finding = visit("gan", "#finding-1").locator("#finding-1")
    expect(finding).to_be_focused()
    expect(finding.locator(".is-cause mark").first).to_have_text("fake.detach()")
    expect(finding.locator(".fixes")).to_contain_text("find_unused_parameters")


def test_a_box_leads_to_its_source_by_mouse(visit):
    page = visit("gan")
    page.locator(".box.cause").click()
    expect(page.locator(".graph .panel")).to_contain_text(f"train.py:{line_of('gan', 'fake.detach()')}")


def test_the_graph_pans_zooms_and_unfolds_by_keyboard(visit):
    page = visit("transformer")
    views = [page.locator(".stage").get_attribute("style")]
    for key in ("ArrowDown", "+"):
        page.locator(".viewport").press(key)
        views.append(page.locator(".stage").get_attribute("style"))
    assert len(set(views)) == 3
    folded = page.locator(".box").count()
    page.locator(".box:has(.unfold)").first.press("Enter")
    page.keyboard.press("Enter")
    assert page.locator(".box").count() > folded
    page.keyboard.press("Backspace")
    expect(page.locator(".box")).to_have_count(folded)


def test_the_search_narrows_the_tree_and_its_matrix(visit):
    page = visit("healthy")
    page.keyboard.press("/")
    page.keyboard.type("enc*bias")
    expect(page.locator("#parameters [role=status]")).to_have_text("2 of 9")
    expect(page.locator("table.tree td.cell.none")).to_have_count(0)
    page.locator("input[type=search]").fill("embed")
    expect(page.locator("table.tree td.cell.all")).to_have_count(0)


def test_the_timeline_marks_the_divergence_and_shows_fsdps_states(visit):
    expect(visit("hang").locator("tr.diverges")).to_contain_text("broadcast")
    expect(visit("fsdp").locator("table.timeline")).to_contain_text("IDLE")


def test_the_theme_follows_the_system_and_the_button(visit):
    page = visit("healthy", color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.locator("#theme").press("Enter")
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_names_and_source_stay_text(visit):
    page = visit("hostile")
    open_all_folds(page)
    shown = page.locator("main").text_content()
    assert [name for name in HOSTILE_NAMES if name.isprintable() and name not in shown] == []
    assert "café </script>" in shown
    expect(page.locator("main img, main script")).to_have_count(0)


def test_2000_parameters_on_64_ranks_make_a_small_page(visit, tmp_path):
    record_ranks(tmp_path, MANY_PARAMETERS)
    assert execute([sys.executable, ROOT / "bench/replicate.py", "gradblame-out", "many", 64], tmp_path).returncode == 0
    gradblame("report", "many", "-o", "many.html", folder=tmp_path)
    assert (tmp_path / "many.html").stat().st_size < 5e6
    page = visit(tmp_path / "many.html")
    expect(page.locator("#parameters [role=status]")).to_have_text("2,000 parameter tensors")
    expect(page.locator("table.ranks")).to_contain_text("63")


ACCUMULATING = """
model = DDP(mlp())
optimizer = sgd(model)
for _ in range(3):
    for part in range({0}):
        with model.no_sync() if part < {0} - 1 else contextlib.nullcontext():
            (model(batch()).square().mean() / {0}).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("parts", [2, 7])
def test_ranks_that_accumulate_alike_share_a_column(visit, tmp_path, parts):
    record_ranks(tmp_path, ACCUMULATING.format(parts))
    timeline = visit(tmp_path / "gradblame-out/report.html").locator("table.timeline")
    expect(timeline.locator("thead th")).to_have_text(["ranks 0-1"])
    expect(timeline).to_contain_text("SGD steps")


LONG_NAMES = """
import torch
from torch import nn
adapter = lambda: nn.ModuleDict({"default": nn.Linear(2, 2, bias=False)})
block = lambda: nn.ModuleDict({"self_attention": nn.ModuleDict({"lora_A": adapter(), "lora_B": adapter()})})
transformer = nn.ModuleDict({"h": nn.ModuleList([block(), block()])})
model = nn.ModuleDict({"base_model": nn.ModuleDict({"transformer": transformer})})
optimizer = torch.optim.SGD(model.parameters())
sum(layer(torch.ones(2)).sum() for layer in model.modules() if isinstance(layer, nn.Linear)).backward()
optimizer.step()
"""


def test_long_names_keep_what_tells_them_apart(visit, tmp_path):
    script = tmp_path / "a_folder_with_a_long_name/outside_of_the_working_one.py"
    for folder in (script.parent, tmp_path / "work"):
        folder.mkdir()
    script.write_text(LONG_NAMES)
    gradblame("run", "-o", tmp_path / "gradblame-out", "--", *launcher(1, script), folder=tmp_path / "work")
    page = visit(tmp_path / "gradblame-out/report.html")
    labels = page.locator("svg.magnitudes > text:has(title)").evaluate_all(
        "all => all.map((each) => each.firstChild.data)"
    )
    assert labels == [f"…h.{layer}…lora_{half}…" for layer in "01" for half in "AB"]
    heading = page.locator("table.tree thead button").first
    expect(heading).to_have_text("backward at outside_of_the_working_one.py:9")
    assert heading.evaluate("each => each.scrollWidth <= each.clientWidth")
    assert "  h.1.self_attention.lora_B.default.weight  " in gradblame("why", "*", folder=tmp_path).stdout


def test_the_curves_show_a_spike_among_more_steps_than_pixels(visit, tmp_path):
    record(tmp_path, SPIKY, "steps=1500", "at=[701]", "factor=1e4", "clip=1")
    page = visit(tmp_path / "gradblame-out/report.html")
    expect(page.locator("#curves figcaption b")).to_have_text(["Loss", "Gradient norm", "Learning rate"])
    norms = page.locator("#curves figure").nth(1)
    spike, clipped = (norms.locator(f"g.{each} > path").bounding_box() for each in ("first", "second"))
    assert spike["y"] == pytest.approx(norms.locator("path.marked").bounding_box()["y"], abs=3)
    assert clipped["y"] > spike["y"] + spike["height"] / 3


def test_the_page_of_two_runs_has_both_curves_and_each_layers_ratio(visit, tmp_path):
    record_both(record, tmp_path, "clip=0.01 | clip=0.01 factor=4")
    diff(tmp_path, "-o", "diff.html")
    page = visit(tmp_path / "diff.html")
    expect(page.locator(".is-cause mark")).to_contain_text("loss * way(")
    expect(page.locator("figure g.second > path")).to_have_count(3)
    expect(page.locator(".ratios tr.differs", has_text="head.weight").locator("td").first).to_have_text("4.0")
