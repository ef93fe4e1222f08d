"""Covariances, tests and intervals, as functions of a problem and its estimates.

Most work in whitened coordinates. `root` is a matrix with root·rootᵀ equal to the inverse
information, so the information of jacobian·root is the identity.
"""
