from . import transformers as transformers
