"""What the sampler and its three backends agree on: parameters, row layout and the request."""
