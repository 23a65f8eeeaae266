"""The NumPy float64 definitions that everything is checked against. Imports no product code."""
