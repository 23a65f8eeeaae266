"""Muon (Keller Jordan and others): momentum, with each matrix's singular values brought near 1.

method     the orthogonalisation of one layer
optimizer  the optax transformation, with Adam for the leaves that are not matrices
"""
