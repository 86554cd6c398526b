from ._grammar import Grammar as Grammar
from ._grammar import GrammarSampler as GrammarSampler
from ._matcher import Matcher as Matcher
from ._processor import GrammarProcessor as GrammarProcessor
from ._vocabulary import GrammarError as GrammarError
from ._vocabulary import Vocabulary as Vocabulary

# isort: split
# For the rest of the package, and not public.
from ._vocabulary import vocabulary_of as vocabulary_of
