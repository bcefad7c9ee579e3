"""The sizes that NVIDIA's kernels are built around."""

LINE, VECTOR = 64, 8  # 16-bit elements in a line of shared memory, and in a thread's access
PANEL_BYTES = 2 * LINE * LINE
SLAB, GROUP_ROWS = 16, 64  # rows of a warp's instruction, and of a warpgroup's
REGISTER_FILE = 65536  # registers of a multiprocessor
LEAST_SPARE_REGISTERS, AMPLE_REGISTERS = 48, 72  # of a thread, for a light epilogue and a heavy one
