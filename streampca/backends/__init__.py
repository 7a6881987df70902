"""Devices, precisions, and the panels and kernels with which they multiply blocks."""
