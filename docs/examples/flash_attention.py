"""The forward pass of flash attention as a custom kernel over tiles."""

import math

import engine
import engine.nn.functional as F


@engine.kernel
def flash_attention(k, query, key, value, causal=False, rows=128, columns=64):
    """The operands are [batch, heads, positions, features], with up to 256 features."""
    batches, heads, queries, features = query.shape
    keys, width = key.shape[2], 16 * math.ceil(features / 16)
    output = k.output(query.shape, query.dtype)
    batch, head, block = k.program(batches, heads, math.ceil(queries / rows))
    corner = batch, head, block * rows, 0
    q = k.copy(query.tile(corner, (rows, width)))

    # The last key that each of the block's queries sees, and the steps that reach them all.
    last = k.full((rows, 1), keys - 1)
    steps = math.ceil(keys / columns)
    if causal:
        last = last.minimum(k.row_numbers(rows) + block * rows)
        steps = ((block + 1) * rows + columns - 1) // columns

    # An online softmax: each row's highest score so far, its sum of weights, and weighted values.
    peak = k.variable(k.full((rows, 1), -math.inf))
    total = k.variable(k.full((rows, 1), 0.0))
    sums = k.variable(k.full((rows, width), 0.0))

    def keys_and_values(step):
        return [x.tile((batch, head, step * columns, 0), (columns, width)) for x in (key, value)]

    for step, (some_keys, some_values) in k.pipeline(steps, keys_and_values, stages=2):
        scores = k.dot(q, some_keys.T) * features**-0.5
        scores = k.where(k.column_numbers(columns) <= last - step * columns, scores, -math.inf)
        highest = peak.value.maximum(scores.max())
        weights, decay = (scores - highest).exp(), (peak.value - highest).exp()
        peak.value = highest
        total.value = total.value * decay + weights.sum()
        sums.value = sums.value * decay
        k.dot(weights.to(value.dtype), some_values, into=sums)

    output.store(corner, sums.value * (1 / total.value))
    return output


if __name__ == "__main__":
    operands = engine.randn(3, 2, 4, 300, 64).bfloat16()
    expected = F.scaled_dot_product_attention(*operands, is_causal=True)
    print((flash_attention(*operands, causal=True) - expected).abs().max())
