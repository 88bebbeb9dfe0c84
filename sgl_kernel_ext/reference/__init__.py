"""The definition of every op, in plain torch. These also are the CPU path.

Rounding follows the activations' dtype. With bfloat16, values are rounded wherever the published model rounds
them. With float32 nothing is rounded, and caches hold float32 values instead of packed records.
"""
