"""Dynamic loss scaling for fp16, whose small gradients would otherwise round to zero.

The scale lives on the device and changes inside the step, so the host never waits for it.
"""

import engine
from engine import Tensor

INITIAL_SCALE = 2.0**16
LARGEST_SCALE = 2.0**24
GROWTH_INTERVAL = 2000


class LossScale:
    def __init__(self, device: str) -> None:
        self.scale = engine.tensor(INITIAL_SCALE, dtype=engine.float32, device=device)
        self.clean_steps = engine.tensor(0, dtype=engine.int32, device=device)

    def update(self, gradients: list[Tensor]) -> Tensor:
        """Halves the scale after an overflow, and doubles it after a long run without one.

        Returns whether the gradients overflowed, in which case the update must be skipped.
        """
        overflow = ~engine.stack([each.isfinite().all() for each in gradients]).all()
        streak = engine.where(overflow, 0, self.clean_steps + 1)
        grown = engine.where(streak == GROWTH_INTERVAL, self.scale * 2, self.scale)
        self.scale.copy_(engine.where(overflow, self.scale / 2, grown).clamp(max=LARGEST_SCALE))
        self.clean_steps.copy_(streak % GROWTH_INTERVAL)
        return overflow

    def tensors(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "clean_steps": self.clean_steps}
