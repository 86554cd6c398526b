from ._custom_generate import custom_generate as custom_generate
from ._generate import Intervention as Intervention
from ._generate import generate as generate
from ._generate import generate_stream as generate_stream
from ._output import Completion as Completion
from ._output import Delta as Delta
from ._processor import SamplerLogitsProcessor as SamplerLogitsProcessor
from ._prompt_cache import PromptCache as PromptCache
from ._surgery import generate_with_surgery as generate_with_surgery
from ._text import TextStream as TextStream

# isort: split
# For the rest of the package, and not public.
from ._drawing import Drawing as Drawing
from ._drawing import Settings as Settings
from ._drawing import open_thought as open_thought
from ._drawing import with_breakers_below as with_breakers_below
from ._generate import new_loop as new_loop
from ._output import Output as Output
from ._rows import model_vocabulary as model_vocabulary
