"""Rendering of names that the default font or UTF-8 cannot represent."""

import pytest
from matplotlib.figure import Figure

from utils.report import figures


@pytest.mark.filterwarnings("ignore:Glyph .* missing from font")
@pytest.mark.parametrize(("file_format", "signature"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_labels_keep_non_latin_text_and_escape_surrogates(file_format, signature):
    names = ["猫", "café", "caf\udce9"]

    @figures.apply_style
    def draw_figure():
        axes = Figure((2, 2)).subplots()
        axes.barh(range(3), [1, 2, 3], tick_label=names)
        axes.set_xticks(range(3), names)
        axes.set_title(names[2])
        return axes.figure

    figure = draw_figure()
    assert figures.render_figure(figure, file_format).startswith(signature)
    (axes,) = figure.axes
    expected = ["猫", "café", r"caf\udce9"]
    for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        assert [label.get_text() for label in labels] == expected
    assert axes.get_title() == expected[2]
