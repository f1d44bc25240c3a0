"""Names compiled functions by strings, since a graph of `torch.compile` can hold none of our objects."""

import os
import weakref
from typing import Any

by_token: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def token_for(function: Any) -> str:
    """Register a function in `by_token` under a new random key, and return the key."""
    by_token[token := os.urandom(16).hex()] = function
    return token
