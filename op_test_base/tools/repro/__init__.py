"""Shrink a failing sample and write it out as a script that needs only Paddle and NumPy."""
