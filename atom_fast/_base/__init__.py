"""What every part of the package shares. Only `tensors` loads torch."""
