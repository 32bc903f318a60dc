"""Devices, memory and the optimizer. Only this package knows how work is placed."""
