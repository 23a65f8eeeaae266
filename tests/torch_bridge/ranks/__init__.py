"""Tests that every rank of a gloo group runs at once. `test_distributed.py` starts the ranks."""
