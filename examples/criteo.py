"""Click logs in Criteo's format, read from a file or generated.

A row has a label of 0 or 1, then 13 whole numbers, then 26 hexadecimal categories. All but the label
may be empty.
"""

import array
import csv
import gzip
import itertools
import re
import sys
import zlib

import torch

COUNTS, CATEGORIES = 13, 26
NAMES = ["label", *(f"I{i + 1}" for i in range(COUNTS)), *(f"C{i + 1}" for i in range(CATEGORIES))]

# pandas writes whole numbers as 5.0 in a column with gaps. 5.000 might be five thousand, and is refused.
FORMS = [
    (re.compile(r"[01](\.0)?"), "0 or 1"),
    *[(re.compile(r"([-+]?[0-9]{1,18}(\.0)?)?"), "a plain whole number, or empty")] * COUNTS,
    *[(re.compile(r"[0-9a-fA-F]{0,8}"), "up to eight hexadecimal digits, or empty")] * CATEGORIES,
]


def records(lines):
    """The checked fields of each row, past empty rows and a header."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip(' \t\r\n,;|"'))
    for place, (number, line) in enumerate(numbered):
        if place == 0:
            separator = max("\t,;| ", key=lambda each: line.count(each) if each != " " else 0.5)
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
        fields = [field.strip() for field in fields]
        if fields[len(NAMES) :] == [""]:  # A separator ends the line.
            fields.pop()
        if len(fields) != len(NAMES):
            raise ValueError(
                f"line {number} has {len(fields)} fields, not 40: a label, 13 numbers and 26 categories, "
                "separated by tabs, commas, semicolons, bars or single spaces"
            )
        if place == 0 and all(re.match(r"[^\W\d]", field) for field in fields[: 1 + COUNTS]):
            known = {name.lower(): name for name in NAMES}
            for field, name in zip(fields, NAMES, strict=True):
                if known.get(field.lower(), name) != name:
                    raise ValueError(f"the header has {field} where {name} belongs")
            continue
        for name, field, (form, meaning) in zip(NAMES, fields, FORMS, strict=True):
            if not form.fullmatch(field):
                raise ValueError(f"line {number} has {field!r} for {name}, which must be {meaning}")
        yield fields


def read(file, table_rows, limit=None):
    """Gives counts (n, 13), bags of table rows (n, 26, 1), and labels (n). Row 0 is for an empty field."""
    numbers, rows = array.array("f"), array.array("i")
    try:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as lines:
            for fields in itertools.islice(records(lines), limit):
                numbers.extend(float(each or 0) for each in fields[: 1 + COUNTS])
                rows.extend(
                    1 + int(each, 16) % (table_rows - 1) if each else 0 for each in fields[1 + COUNTS :]
                )
    except UnicodeError:
        sys.exit(f"Cannot read {file}: it is not UTF-8 text.")
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        sys.exit(f"Cannot read {file}: {error}.")
    if not rows:
        sys.exit(f"Cannot read {file}: it has no rows of data.")
    numbers = torch.frombuffer(numbers, dtype=torch.float32).view(-1, 1 + COUNTS)
    return numbers[:, 1:], torch.frombuffer(rows, dtype=torch.int32).view(-1, CATEGORIES, 1), numbers[:, 0]


def generate(samples, table_rows, seed):
    """The same, with two rows in a bag. A click depends on a count, two bags, and how two others pair."""
    generator = torch.Generator().manual_seed(seed)
    counts = torch.randn(samples, COUNTS, generator=generator).add(1).exp().floor()
    bags = (
        table_rows ** torch.rand(samples, CATEGORIES, 2, generator=generator) ** 2
    ).int()  # A few are common.
    bags = bags.clamp(max=table_rows - 1)
    taste = torch.randn(4, table_rows, generator=generator)
    a, b, c, d = (taste[table][bags[:, table]].sum(1) for table in range(4))
    logits = counts[:, 0].log1p() + a + b + c * d / 2
    return counts, bags, torch.bernoulli((logits - logits.mean() - 1).sigmoid(), generator=generator)
