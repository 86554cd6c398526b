from ._invariant import invariant as invariant

# isort: split
# For the rest of the package, and not public.
from ._invariant import is_invariant as is_invariant
