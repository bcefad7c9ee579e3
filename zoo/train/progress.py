"""The progress bar."""

import sys
import time

from tqdm import tqdm

from zoo.report.summary import item_speed

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
_SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    """Shows the loss, the speed and the time left on standard error: in a log, as whole lines."""

    def __init__(self, done: int, steps: int, items_per_step: int) -> None:
        self._steps, self._items_per_step = steps, items_per_step
        self._bar = tqdm(
            initial=done,
            total=steps,
            desc="preparing kernels",
            bar_format=_BAR,
            dynamic_ncols=True,
            miniters=1,
            disable=None,
        )
        self._next_line = 0.0

    def show(self, step: int, epoch: int, loss: float, items_per_second: float | None) -> None:
        speed = ""
        if items_per_second:  # tqdm's own estimate would count the compiling as a slow step.
            left = (self._steps - step) * self._items_per_step / items_per_second
            speed = f", {item_speed(items_per_second)}, {tqdm.format_interval(left)} left"
        if not self._bar.disable:
            self._bar.set_description_str(f"epoch {epoch}", refresh=False)
            self._bar.set_postfix_str(f"loss {loss:.4f}{speed}", refresh=False)
            self._bar.update(step - self._bar.n)
        elif (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            place = f"step {step:,} of {self._steps:,}, epoch {epoch}"
            print(f"{place}: loss {loss:.4f}{speed}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
