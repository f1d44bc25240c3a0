"""Keeps in shared memory the values of a point that overflow the registers.

ptxas would spill them to local memory. Those of a multiprocessor's threads overflow its L1 cache, and each
byte then costs as much as a byte of the arrays.
"""
