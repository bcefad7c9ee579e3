"""A language model's part of the report: prompts, and what the model wrote after them."""

from collections.abc import Sequence
from html import escape

from zoo.files.text import printable


def sample_section(samples: Sequence[tuple[str, str]]) -> str:
    blocks = "".join(
        f'<pre class="sample"><span>{escape(printable(prompt))}</span>'
        f"{escape(printable(continuation))}</pre>"
        for prompt, continuation in samples
    )
    return f"<p>The prompt is in colour, and the model wrote the rest.</p>{blocks}"
