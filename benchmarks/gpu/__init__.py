"""`make gpu-check`. Cases are pytest tests, and `stages.py` says in what order they run."""
