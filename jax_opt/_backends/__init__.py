"""Chooses what runs a body, and runs it there.

backend    what a back end is
cpu        the CPU kernel; `pallas` and `xla` are the other back ends
selection  their one ordered list, and what `backend=` makes of it
dispatch   gives each leaf to the first that supports it, under any JAX transformation
per_shard  runs a kernel on each device's shard, with the help of `sharding`
trial      tries a GPU kernel before it is trusted
"""
