"""Signal processing, as in `torch.signal`."""

from engine.signal import windows

__all__ = ["windows"]
