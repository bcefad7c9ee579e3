"""What PyTorch keeps under `torch.utils`."""

from engine.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
