"""Chooses what runs a body, and runs it there.

backend    what a back end is
cpu, pallas, xla    the back ends
selection  their one ordered list, and what `backend=` makes of it
dispatch   gives each leaf to the first that supports it, under any JAX transformation
per_shard, sharding    many devices
trial      tries a GPU kernel before `auto` trusts it
"""
