from ._draws import Draws as Draws
from ._draws import Verified as Verified
from ._errors import SamplingError as SamplingError
from ._errors import Status as Status
from ._head import OutputHead as OutputHead
from ._packets import PacketSampler as PacketSampler
from ._sample import sample as sample
from ._sampler import Sampler as Sampler
from ._sampler import SamplingParams as SamplingParams

# isort: split
# For the rest of the package, and not public.
from ._errors import cause_of as cause_of
from ._rows import resolve_seed as resolve_seed
