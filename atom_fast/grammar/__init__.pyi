from ._grammars import Grammar as Grammar
from ._grammars import GrammarSampler as GrammarSampler
from ._matcher import Matcher as Matcher
from ._processor import GrammarProcessor as GrammarProcessor
from ._vocabularies import GrammarError as GrammarError
from ._vocabularies import Vocabulary as Vocabulary

# isort: split
# For the rest of the package, and not public.
from ._grammars import grammar_of as grammar_of
from ._vocabularies import vocabulary_of as vocabulary_of
