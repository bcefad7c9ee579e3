"""The ways to extend a program. A rule takes the draft and one of its values, and adds steps."""

from fuzzing.rules import elementwise, movement, networks, reductions, updates

# Each with its weight
RULES = movement.RULES | elementwise.RULES | reductions.RULES | networks.RULES | updates.RULES
