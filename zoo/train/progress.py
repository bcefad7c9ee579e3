"""The progress bar."""

import sys

from tqdm import tqdm

from zoo.report.summary import item_speed

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


class ProgressBar:
    """Shows the loss, the speed and the time left on standard error."""

    def __init__(self, done: int, steps: int, items_per_step: int) -> None:
        self._steps, self._items_per_step = steps, items_per_step
        self._bar = tqdm(
            initial=done,
            total=steps,
            desc="preparing kernels",
            bar_format=_BAR,
            dynamic_ncols=True,
            miniters=1,
            mininterval=0.1 if sys.stderr.isatty() else 5.0,  # A log file keeps every redraw.
        )

    def show(self, step: int, epoch: int, loss: float, items_per_second: float | None) -> None:
        speed = ""
        if items_per_second:  # tqdm's own estimate would count the compiling as a slow step.
            left = (self._steps - step) * self._items_per_step / items_per_second
            speed = f", {item_speed(items_per_second)}, {tqdm.format_interval(left)} left"
        self._bar.set_description_str(f"epoch {epoch}", refresh=False)
        self._bar.set_postfix_str(f"loss {loss:.4f}{speed}", refresh=False)
        self._bar.update(step - self._bar.n)

    def close(self) -> None:
        self._bar.close()
