"""Gluon's blocks and parameters."""
