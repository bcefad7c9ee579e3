"""Makes HTML of users' text, which stays text, and puts a page around it."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from zoo.base.logs import printable


def as_html(text: object) -> str:
    """A file's name need not be Unicode."""
    return escape(printable(str(text)).encode(errors="replace").decode())


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "numbers") -> str:
    """Of plain texts. Each row's first stays in view while the others scroll."""
    head = "".join(f'<th scope="col">{as_html(text)}</th>' for text in header)
    body = "".join(
        f'<tr><th scope="row"><div>{as_html(first)}</div></th>'
        f"{''.join(f'<td>{as_html(cell)}</td>' for cell in cells)}</tr>"
        for first, *cells in rows
    )
    return f'<div class="scroll"><table class="{kind}"><tr>{head}</tr>{body}</table></div>'


def page(title: str, top: str, sections: Mapping[str, str], reload_seconds: int = 0) -> str:
    """`top` and the sections are HTML already."""
    frame = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return frame.substitute(
        title=as_html(title),
        reload=f'<meta http-equiv="refresh" content="{reload_seconds}">' if reload_seconds else "",
        top=top,
        sections="\n".join(f"<h2>{as_html(name)}</h2>\n{html}" for name, html in sections.items()),
    )
