"""HTML in which every string is escaped, unless it was made here."""

from collections.abc import Iterable
from html import escape

from shardmill.report.text import printable


class Html(str):
    """Text that is markup already, and so is not escaped."""


Content = str | Iterable["Content"] | None


def tag(name: str, css_class: str = "", *content: Content, **attributes: object) -> Html:
    pairs = {"class": css_class, **attributes}.items()
    listed = "".join(f' {key}="{_escaped(str(value))}"' for key, value in pairs if value != "")
    return Html(f"<{name}{listed}>{_markup(content)}</{name}>")


def _markup(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _escaped(content)
    return "".join(map(_markup, content or ()))


def _escaped(text: str) -> str:
    return escape(printable(text))
