"""How an optimizer's state is stored.

buffer    one array of state: its names, its shape and its floating-point dtype
plain     floating-point values, which `rounding` rounds stochastically
coded     the interface of the formats that store integer codes and scales
int8      the format of state_dtype="int8" and grad_dtype="int8"
error_byte  a weight's rounding error, for error_feedback="int8"
"""

from kernels_pallas.formats import int8 as int8  # importing a format registers it
