"""Memory, kernels and commands on a Vulkan device."""
