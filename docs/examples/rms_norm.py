"""A fused RMSNorm as a custom kernel, with its gradient."""

import engine


@engine.kernel
def rms_norm(k, x, weight, eps=1e-6):
    rows, width = x.shape
    y = k.output(x.shape, x.dtype)
    row = k.program(rows)  # from here on, once for each row, in parallel
    squares = k.sum(width, lambda column: x[row, column].float() ** 2)
    scale = (squares / width + eps).rsqrt()
    for column in k.across(width):
        y[row, column] = x[row, column] * scale * weight[column]
    return y


@rms_norm.gradient
def _(gradient, x, weight, eps=1e-6):
    gradient, x = gradient.float(), x.float()
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    normal, weighted = x * scale, gradient * weight
    along_normal = (weighted * normal).mean(1, keepdim=True)
    return (weighted - normal * along_normal) * scale, (gradient * normal).sum(0)


if __name__ == "__main__":
    x, weight = engine.randn(4, 8), engine.ones(8, requires_grad=True)
    rms_norm(x, weight).sum().backward()
    print(weight.grad)
