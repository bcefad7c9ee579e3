"""A matrix product as a custom kernel over tiles."""

import math

import engine


@engine.kernel
def matmul(k, a, b, rows=128, columns=256, depth=64):
    c = k.output((a.shape[0], b.shape[1]), a.dtype)
    i, j = k.program(math.ceil(c.shape[0] / rows), math.ceil(c.shape[1] / columns))
    total = k.variable(k.full((rows, columns), 0.0))

    def operands(step):
        left = a.tile((i * rows, step * depth), (rows, depth))
        return left, b.tile((step * depth, j * columns), (depth, columns))

    for _, (left, right) in k.pipeline(math.ceil(a.shape[1] / depth), operands):
        k.dot(left, right, into=total)
    c.store((i * rows, j * columns), total.value)
    return c


if __name__ == "__main__":
    a, b = engine.randn(300, 200).bfloat16(), engine.randn(200, 500).bfloat16()
    print((matmul(a, b) - a @ b).abs().max())
