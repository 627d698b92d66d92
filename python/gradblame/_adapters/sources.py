"""Source that the recorder cannot take from disk: a notebook's cells, and files that were saved during the run."""

from __future__ import annotations

import linecache
import tokenize
import warnings
from types import CodeType

from .._interrupts import ignoring
from .._native import Native


def _code_in(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _code_in(inner))]


def _offer_if_it_compiles(native: Native, path: str, text: str) -> None:
    """The recorder uses the text only for the functions that it compiles to."""
    with ignoring(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        native.offer_source(path, text, _code_in(compile(text, path, "exec", dont_inherit=True)))


def supply_sources(native: Native) -> None:
    if not (requests := native.source_requests()):
        return
    for path, is_on_disk, earlier_text in requests:
        if not is_on_disk:
            native.offer_source(path, "".join(linecache.getlines(path)))
            continue
        if earlier_text:
            _offer_if_it_compiles(native, path, earlier_text)
        with ignoring(OSError, SyntaxError, ValueError), tokenize.open(path) as file:
            _offer_if_it_compiles(native, path, file.read())
    native.close_source_requests()
