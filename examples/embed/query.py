"""A small query engine. Its threads interpret a filter until the compiled form of it is ready."""

import operator
import random
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import kiln

COLUMNS = ("price", "weight", "rating")
RELATIONS = {"<": operator.lt, ">": operator.gt, "==": operator.eq}
ROWS_IN_BLOCK = 2000
BLOCKS = 400

Block = list["array[float]"]  # one array for each column


@dataclass
class Comparison:
    column: str
    relation: str
    value: float

    def holds(self, block: Block, row: int) -> bool:
        return bool(RELATIONS[self.relation](block[COLUMNS.index(self.column)][row], self.value))

    def as_c(self) -> str:
        return f"(columns[{COLUMNS.index(self.column)}][row] {self.relation} {self.value.hex()})"


class Query:
    """Counts the rows for which all the comparisons hold."""

    def __init__(self, *comparisons: Comparison) -> None:
        self.comparisons = comparisons
        source = f"""long count(const double **columns, long rows) {{
          long found = 0;
          for (long row = 0; row < rows; row++) found += {" & ".join(c.as_c() for c in comparisons)};
          return found;
        }}"""
        self.build = kiln.submit(
            "c", source=source, functions={"count": "long (const double **, long)"}
        )
        self.library: kiln.Library | None = None
        self.build.add_done_callback(lambda _: self.adopt())

    def adopt(self) -> None:
        """Switches to the compiled code, on kiln's thread. After a failed build, nothing changes."""
        if not self.build.exception():
            self.library = self.build.result().load()

    def scan(self, block: Block) -> tuple[str, int]:
        rows = len(block[0])
        if self.library:
            return "compiled", self.library.count(block, rows)  # Other threads run meanwhile.
        found = sum(all(c.holds(block, row) for c in self.comparisons) for row in range(rows))
        return "interpreted", found


def main() -> None:
    block = [array("d", (random.random() for _ in range(ROWS_IN_BLOCK))) for _ in COLUMNS]
    query = Query(Comparison("price", "<", 0.5), Comparison("rating", ">", 0.9))
    with ThreadPoolExecutor(4) as pool:
        scans = list(pool.map(query.scan, [block] * BLOCKS))
    query.build.result()
    query.adopt()
    scans.append(query.scan(block))
    (found,) = {count for _, count in scans}
    print(f"blocks: {dict(Counter(way for way, _ in scans))}; the same rows, {found}, in each")


if __name__ == "__main__":
    main()
