"""What the sampler's kernels cost, counted without a GPU, in the release and the working tree.

All modules but `__main__` also run against the release, so they import only what both trees have.
"""
