"""Chooses what runs a kernel body, and runs it there."""
