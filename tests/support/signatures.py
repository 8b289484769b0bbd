"""Signatures as the reference writes them."""

import inspect
import re

from umbel.runtime.loader import DEFAULT_CACHE_BYTES


def written_signature(function):
    """Its parameters and their defaults, without `self` and without annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = str(inspect.Signature(plain)).replace("'", '"')
    return re.sub(rf"\b{DEFAULT_CACHE_BYTES}\b", "…", text)  # it depends on the machine
