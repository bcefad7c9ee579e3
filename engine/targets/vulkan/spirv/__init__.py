"""SPIR-V from the kernel IR: first as the text that Khronos's tools read, and then as words."""
