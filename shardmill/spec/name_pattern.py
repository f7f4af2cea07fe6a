"""The syntax of `source.pattern`, such as `{subject}_{trial}.npy`."""

import re


class NamePattern:
    """A pattern for the end of a path.

    `{name}` takes the shortest text that fits, and `*` skips any. Neither crosses a slash.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        parts = re.split(r"\{(\w+)\}", text)
        literals, self.names = parts[::2], parts[1::2]
        if not self.names or any(set("{}") & set(literal) for literal in literals):
            raise ValueError("name each column in braces, as in {subject}_{trial}.npy")
        if len(set(self.names)) < len(self.names) or "" in literals[1:-1]:
            raise ValueError("each {name} must appear once, with some text before the next")
        escaped = ["[^/]*".join(map(re.escape, literal.split("*"))) for literal in literals]
        self.regex = re.compile(f"(?:^|/){'([^/]+?)'.join(escaped)}\\Z")
