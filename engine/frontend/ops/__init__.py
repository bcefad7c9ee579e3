"""PyTorch's operations: each promotes and broadcasts its tensors, and builds graph nodes."""
