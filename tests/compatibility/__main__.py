"""`python -m tests.compatibility [AREA...]` adds what is new to the record. It removes nothing."""

import sys

from tests.compatibility import areas
from tests.compatibility.record import additions, breaks, to_text


def update(area):
    promised, present = areas.promised(area), areas.present(area)
    if broken := list(breaks(promised, present)):
        print(*(f"{area}: refused: {each}" for each in broken), sep="\n")
        return False
    for each in additions(promised, present):
        print(f"{area}: added: {each}")
    (areas.FOLDER / f"{area}.txt").write_text(to_text(present))
    return True


if __name__ == "__main__":
    sys.exit(not all([*map(update, sys.argv[1:] or areas.AREAS)]))
