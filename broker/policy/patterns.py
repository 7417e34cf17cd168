"""The policy's one wildcard. Casbin's own matchers each let some names slip past a deny."""


def matches(pattern: str, name: str) -> bool:
    """`*` matches any run of characters. Nothing else is special."""
    if "*" not in pattern:
        return pattern == name
    first, *middle, last = pattern.split("*")
    start, end = len(first), len(name) - len(last)
    if start > end or not name.startswith(first) or not name.endswith(last):
        return False
    for part in middle:
        start = name.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True
