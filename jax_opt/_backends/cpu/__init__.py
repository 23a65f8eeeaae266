"""The CPU kernel: C++ loads, stores and threads around arithmetic printed from a rule.

The runtime, `entry_points.cc`, is built once. Each rule and combination of dtypes then gets a small
library of its own, which `source` writes around `step.h`, with every choice made at compile time.
"""
