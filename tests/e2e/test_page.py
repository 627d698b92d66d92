"""The HTML page in a real browser. Every test also fails on a console error or a request for another file."""

import shutil
import sys

import pytest
from distributed import record_ranks
from harness import ROOT, execute, gradblame
from playwright.sync_api import expect, sync_playwright
from shown_runs import HOSTILE_NAMES, RUNS, line_of, shown_run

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
    expect(page.locator("#parameters [role=status]")).to_have_text("2,000 parameters")
    expect(page.locator("table.ranks")).to_contain_text("63")
