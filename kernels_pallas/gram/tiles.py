"""The shape of the pieces in which both compilers take X."""

TILE = 128  # rows of X in a tile
DEPTH = 32  # columns of X in one step of the sum: 128 bytes, the width of a swizzle
