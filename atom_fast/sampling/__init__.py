"""The fused sampler."""
