"""Names compiled functions by text, since a graph of `torch.compile` can hold none of our objects."""

import os
import weakref
from typing import Any

by_token: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def token_for(function: Any) -> str:
    by_token[token := os.urandom(16).hex()] = function
    return token
