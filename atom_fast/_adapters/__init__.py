"""All that the package knows of the models and tokenizers of other libraries."""
