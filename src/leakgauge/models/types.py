"""transformers builds its classes at run time, so their attributes have no useful static types."""

from typing import Any

Model = Any
Tokenizer = Any
