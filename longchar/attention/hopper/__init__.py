"""The back end for NVIDIA's Hopper GPUs: flash attention over the band, in Pallas's Mosaic GPU.

`backend` lays the operands out, `passes` holds the arithmetic, and `sweep` moves the data.
"""
