"""Loads a checkpoint through the floating-point weight loaders of an inference engine.

The engine receives each quantized matrix as a `MatrixView`, and slices it for its rank and its
fused layers as it would a float tensor. It copies the slices into `Placeholder`s, from whose
records the quantized layers are assembled. So no format is described twice.
"""
