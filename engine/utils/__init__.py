"""What PyTorch keeps under `torch.utils`."""

from engine.utils import checkpoint

__all__ = ["checkpoint"]
