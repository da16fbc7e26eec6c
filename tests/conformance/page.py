"""docs/coverage.md, from the results of a whole run."""

import collections
import textwrap

import torch

from conformance import catalogue, operators

CHECKS = {
    **{name: f"Values in {name}" for name in operators.DTYPES + operators.SMALL_INTEGERS},
    "gradients": "Gradients in float32",
    "compiled": "Values in float32 through `torch.compile`",
    "strides": "Strides of the results",
    "noncontiguous": "Non-contiguous inputs",
    "out": "`out=`",
    "errors": "The exception's type, for `error_inputs`",
    **{name: f"Compiles for {name}, with its gradients" for name in operators.TARGETS},
    "module": "`module_db`: outputs, gradients and buffers",
    "optimizer": "`optim_db`: three steps, in every implementation",
}

VERSION = torch.__version__.split("+")[0]
METHOD = f"""\
PyTorch {VERSION}'s own `op_db`, `module_db` and `optim_db`, run on XLA's CPU plugin and compared with
PyTorch on the CPU. libtpu does the compiling for TPUs; nothing here has run on a chip. `make coverage`
writes this page.

An entry passes a check if all the samples tried have the CPU's shapes, dtypes and values, within 2e-3, or
5e-2 for 16-bit floats. Where not every sample is tried, the choice is seeded. Entries that are random,
uninitialised or sparse are left out, and so are samples that the CPU does not run. Of equal elements,
`topk`, `median` and the like may point at any. Singular vectors and eigenvectors may have any phase.

Values and gradients in float32, and the TPUs, are checked with the default compile options. To save time,
the other checks run with the CPU plugin's optimization level at 0 and its fusion emitters off. `make test`
runs a slice of every check with the defaults."""


def share(count, total):
    return f"{count} ({100 * count / total:.1f}%)"


def table(results):
    yield "| Check | Samples each | Entries | Samples passed | On the device | With the fallback |"
    yield "|---|--:|--:|--:|--:|--:|"
    for check, title in CHECKS.items():
        own = [each for each in results if each.name.endswith(f"/{check}") and each.outcome != "inapplicable"]
        counts = collections.Counter(each.outcome for each in own)
        if own:
            yield (
                f"| {title} | {catalogue.MOST_SAMPLES.get(check, 'all')} | {len(own)} "
                f"| {sum(each.samples for each in own):,} | {share(counts['pass'], len(own))} "
                f"| {share(counts['pass'] + counts['fallback'], len(own))} |"
            )


def failures(results):
    entries = collections.defaultdict(lambda: collections.defaultdict(list))
    for result in results:
        if result.outcome not in ("pass", "inapplicable"):
            known = catalogue.known_failure(result.name) if catalogue.is_expected(result) else None
            entry, check = result.name.split("/")
            entries[result.outcome, known["reason"] if known else "**Unexpected.**"][entry].append(check)
    yield "| Outcome | Reason | Entries |"
    yield "|---|---|---|"
    for (outcome, reason), own in sorted(entries.items()):
        names = (
            f"`{entry}`" + ("" if "float32" in checks else f" ({', '.join(checks)})")
            for entry, checks in sorted(own.items())
        )
        yield f"| {outcome} | {reason} | {', '.join(names)} |"


def render(results):
    paragraphs = [
        textwrap.fill(" ".join(each.split()), 120, break_on_hyphens=False) for each in METHOD.split("\n\n")
    ]
    note = (
        "These are from `tests/conformance/known_failures.toml`, and include all that the TPU compiler\n"
        "refuses. An entry with no check beside it fails in float32."
    )
    parts = [
        "# Coverage",
        *paragraphs,
        "\n".join(table(results)),
        "## Failures",
        note,
        "\n".join(failures(results)),
    ]
    return "\n\n".join(parts) + "\n"
