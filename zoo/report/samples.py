"""A language model's part of the report: prompts, and what the model wrote after them."""

from collections.abc import Sequence

from zoo.report.markup import as_html


def sample_section(samples: Sequence[tuple[str, str]]) -> str:
    blocks = "".join(
        f'<pre class="sample"><span>{as_html(prompt)}</span>{as_html(continuation)}</pre>'
        for prompt, continuation in samples
    )
    return f"<p>The prompt is in colour, and the model wrote the rest.</p>{blocks}"
