"""What a chart shows."""

from xml.etree import ElementTree

from topdown.lab.reports import plots


def test_a_bar_carries_its_own_length():
    svg = ElementTree.fromstring(plots.draw(plots.Bars("title", {"small": 2.5, "large": -14}, "error")))
    assert {"+2.50", "−14"} <= {each.text for each in svg.findall(".//{*}text")}
