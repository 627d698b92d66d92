"""DOT and SVG: what they draw, and that Graphviz and an XML parser accept them."""

import json
from xml.etree import ElementTree

import pytest
from harness import execute
from shown_runs import HOSTILE_NAMES, RUNS, line_of, output, refusal

SVG = "{http://www.w3.org/2000/svg}"
pytestmark = pytest.mark.xdist_group("shown")


def boxes(name, *options):
    """The classes and the text of each box of the SVG."""
    picture = ElementTree.fromstring(output(name, "report", "--format", "svg", *options))
    groups = [group for group in picture.iter(f"{SVG}g") if "data-box" in group.attrib]
    return [(group.get("class").split(), " ".join(group.itertext())) for group in groups]


def nodes_by_dot(name, folder, *options):
    drawn = execute(["dot", "-Tjson"], folder, stdin=output(name, "report", "--format", "dot", *options))
    assert drawn.returncode == 0, drawn.stderr
    return [each for each in json.loads(drawn.stdout)["objects"] if "nodes" not in each and "pos" in each]


@pytest.mark.parametrize("name", RUNS)
def test_dot_accepts_the_graph_that_the_svg_shows(tmp_path, name):
    assert len(nodes_by_dot(name, tmp_path)) == len(boxes(name)) > 1


def test_the_cut_is_marked_with_its_line_and_not_only_by_colour(tmp_path):
    (cause,) = [text for classes, text in boxes("gan") if "cause" in classes]
    assert f"train.py:{line_of('gan', 'fake.detach()')}" in cause
    assert "arrowhead=tee" in output("gan", "report", "--format", "dot")


def test_an_in_place_fault_is_told_as_saved_written_needed():
    shown = " ".join(text for _, text in boxes("in_place")).lower()
    assert [word for word in ("saved", "written", "needed") if word not in shown] == []


def test_a_deep_transformer_is_folded_and_can_be_unfolded():
    folded = boxes("transformer")
    assert len(folded) <= 40
    assert any("repeat" in classes for classes, _ in folded)
    assert not any("attention" in text for _, text in folded if "layers.7" in text)
    assert len(boxes("transformer", "--unfold", "layers.7")) > len(folded)


def test_the_full_graph_of_a_chosen_step_and_rank(tmp_path):
    options = ["--graph", "full", "--step", "2", "--rank", "1"]
    labels = [node["label"] for node in nodes_by_dot("healthy", tmp_path, *options)]
    assert sum("linear" in label for label in labels) == 4
    assert "Rank 1, step 2" in output("healthy", "report", "--format", "dot", *options)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--format", "svg", "--rank", "5"], "only ranks 0-1"),
        (["--format", "svg", "--step", "99"], "99"),
        (["--format", "svg", "--finding", "1"], "this run has 0"),
        (["--format", "svg", "--unfold", "encodre"], "did you mean encoder?"),
        (["--step", "1"], "need --format dot or svg"),
    ],
)
def test_a_picture_that_does_not_exist(options, advice):
    assert advice in refusal("healthy", "report", *options)


def test_names_stay_text(tmp_path):
    options = ["--unfold", "*"]
    picture = ElementTree.fromstring(output("hostile", "report", "--format", "svg", *options))
    assert {each.tag.removeprefix(SVG) for each in picture.iter()}.isdisjoint({"script", "img", "b"})
    drawn = execute(["dot", "-Tsvg"], tmp_path, stdin=output("hostile", "report", "--format", "dot", *options))
    for svg in (picture, ElementTree.fromstring(drawn.stdout)):
        shown = "\n".join(svg.itertext())
        assert [name for name in HOSTILE_NAMES if name.isprintable() and name not in shown] == []
