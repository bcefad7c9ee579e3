"""Several devices that run their plans side by side, and the links between them."""
