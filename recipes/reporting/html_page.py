"""One self-contained HTML page of tables and plots, with no scripts."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape

from growkit.recipes.reporting.results import Section
from growkit.recipes.reporting.tables import captioned
from growkit.recipes.tables import printable, table
from markdown_it import MarkdownIt

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>growkit report</title>
<style>
body { font: 15px system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .6em; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
details { margin: .4em 0; } summary { cursor: pointer; }
figure { margin: 2em 0; } img { max-width: 100%; } figcaption, p { color: #555; }
</style></head><body><h1>growkit report</h1>
<p>Means over seeds, ± their standard deviation. AAC is the final average accuracy; BWT and FWT are backward
and forward transfer. "At growth" and "After warm-up" are the changes in the earlier tasks' accuracy since
just before the first growth.</p>
"""


def as_html(sections: Sequence[Section], _: bool) -> str:
    """Write the report as one page, which always has the details, folded away."""
    from growkit.recipes.reporting.plots import PLOTS, png

    parts = [_HEAD]
    for section in sections:
        for index, (caption, cells) in enumerate(captioned(section, with_details=True)):
            form = "<details><summary>{}</summary>{}</details>" if index else "<h2>{}</h2>{}"
            rendered = MarkdownIt("js-default").render(table(cells, markdown=True))
            parts.append(form.format(escape(printable(caption)), rendered))
        for plot, caption in PLOTS.items():
            if figure := plot(section.rows):
                source = f"data:image/png;base64,{b64encode(png(figure)).decode()}"
                image = f'<img alt="{escape(caption)}" src="{source}">'
                parts.append(f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>")
    return "\n".join([*parts, "</body></html>\n"])
