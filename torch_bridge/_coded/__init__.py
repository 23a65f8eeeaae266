"""Tensors that look like 16-bit ones to torch, and hold something else.

stand_in  a tensor with no memory, and a table of the operations that it implements
tensor    one that stands for codes and scales: a packed gradient, or a quantized weight
weight    what a quantized weight adds to that
"""
