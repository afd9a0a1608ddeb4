"""Real sentences that need no download."""

import itertools
import re

from longchar.data.python_docs import python_docs


def sentences(count: int) -> list[str]:
    """From Python's own manual, which starts again when it runs out."""
    prose = " ".join(b" ".join(python_docs()).decode("ascii", "ignore").split())
    found = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,-]{20,240}\.", prose))
    return list(itertools.islice(itertools.cycle(found), count))
