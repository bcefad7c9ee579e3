"""From a graph to a plan: shard, simplify, lower and lay out, fuse, and plan memory."""
