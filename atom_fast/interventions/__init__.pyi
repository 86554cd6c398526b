from ._intervention import Intervention as Intervention

# isort: split
# For the rest of the package, and not public.
from ._active import forbids_cache as forbids_cache
from ._active import is_edited as is_edited
