"""Sizes that bound memory and divide the work. Only the limits can change what a build gives."""

BLOCK_BYTES = 1 << 20  # Small enough that each pass over a block finds it in the cache.
TASK_BYTES = 64 << 20
TASK_FILES = 2000
IN_PLACE_BYTES = 1 << 20  # Smaller files are quicker to copy than to open again.
DOCUMENTS_AT_ONCE = 1 << 16

MAX_RECORD_BYTES = 32 << 20
MAX_PENDING_BYTES = 8 << 20
MAX_SPAN_BYTES = 1 << 20
MAX_NAME_BYTES = 1 << 10  # Of a separator or a field.
MAX_EXAMPLES = 100
