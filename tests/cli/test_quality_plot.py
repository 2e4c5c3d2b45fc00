"""Names in a plot are never boxes. matplotlib warns of each character that it has to draw as one."""

import pytest

from blockscale.cli.quality_plot import draw

pytestmark = pytest.mark.filterwarnings("error")


def rows(*names):
    return [{"model": name, "base": names[0], "size": 1e6, "kld": 0.1, "kld_error": 0.01} for name in names]


@pytest.mark.parametrize("file_format", ["png", "svg", "pdf"])
def test_every_character_has_a_glyph(file_format):
    assert draw(rows("模型.gguf", "\U00013000\x1b[2J\u202e.gguf"), file_format)


def test_another_font_is_tried_before_an_escape():
    """matplotlib brings STIX, which has the script letter."""
    picture = draw(rows("\U0001d49c.gguf", "\x1b\u202e.gguf"), "svg").decode()
    assert "\U0001d49c.gguf" in picture and r"\x1b\u202e.gguf" in picture
