"""Printing a result as a title and a few labelled rows, in a terminal and in a notebook."""

from collections.abc import Iterable

from ckptreg.wording import printable


class Summarized:
    """`repr` gives one line. `print` and notebooks show that line and the rows below it."""

    __slots__ = ()

    def _summary_rows(self) -> Iterable[tuple[str, object]]:
        raise NotImplementedError

    def __str__(self) -> str:
        rows = list(self._summary_rows())
        width = max((len(label) for label, _ in rows), default=0)
        lines = [repr(self), *(f"  {label:{width}}  {text}" for label, text in rows)]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        from html import escape

        return f'<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'
