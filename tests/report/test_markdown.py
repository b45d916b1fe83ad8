import pytest
from markdown_it import MarkdownIt

from nudgeflow.report.markdown import markdown_summary

AWKWARD = [
    "<script>x</script> <img src=y>",
    "a | b \\| c",
    "![x](y) [z](w)",
    "*a* _b_ `c` ~~d~~ &amp;",
    "# heading",
    "- item",
    "1. item",
    "---",
    "two\n\nparagraphs",
]


def tokens(text):
    figures = {"score": 0.5, "interval": [0.25, 0.75], "problems": 8}
    models = {text: figures, "final": figures | {"score": None}}
    gain = {"delta": 0.125, "interval": [0.0, 0.25], "problems": 8}
    summary = {
        "model": {"name": text, "version": 2},
        "gate": {"reason": text, "challengers": [{"version": 1, "reason": text}]},
        "evaluation": {text: {"metric": "accuracy", "models": models, "final_minus": {text: gain}}},
        "stages": [{"name": text, "status": "ran", "attempts": 1, "seconds": 119.7}],
        "notes": [text],
        "report": text,
    }
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown_summary(summary))
    return [token for block in blocks for token in block.children or [block]]


def test_the_summary_has_the_scores_and_the_stages():
    shown = {token.content for token in tokens("base")}
    assert {"base, version 2", "50.0 [25.0, 75.0]", "+12.5 [+0.0, +25.0]", "none graded", "2 min 00 s"} <= shown


@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_stays_text(text):
    expected = [(token.type, token.content.replace("PLAIN", " ".join(text.split()))) for token in tokens("PLAIN")]
    assert [(token.type, token.content) for token in tokens(text)] == expected
