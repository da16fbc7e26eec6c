import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # The cache and changing shapes

    XLA compiles a program for fixed shapes, and compiling takes far longer than running. Systolic avoids it
    in three ways: numbers are inputs, changing sizes are padded, and executables are kept on disk.
    """)


@app.cell
def _():
    import json
    import tempfile

    import marimo as mo
    import torch

    import torch_systolic  # noqa: F401
    from helpers import counted, lines, listing, python, table, text

    return (
        counted,
        json,
        lines,
        listing,
        mo,
        python,
        table,
        tempfile,
        text,
        torch,
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Numbers are inputs

    Fifty temperatures need one program at most. Run the cell again and they need none, since it is in memory.
    """)


@app.cell
def _(counted, table, torch):
    logits = torch.linspace(-1, 1, 37).to("tpu")
    with counted() as temperatures:
        for _step in range(50):
            (logits / (0.55 + _step / 10)).softmax(0).cpu()
    table(["Launches", "New programs"], [(temperatures.launches, temperatures.programs)])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Sizes are padded

    A program's first run has exact sizes. When it comes back with another length, that dimension is padded to
    a bucket of 16, 32, 64 and so on. You pad nothing yourself, and results keep their exact shapes.

    Each length below is used once. Buckets that this process has seen stay in memory, so after you move the
    slider the line rises only where a bucket is new.
    """)


@app.cell
def _(mo):
    longest = mo.ui.slider(50, 500, step=50, value=200, label="Longest sequence", show_value=True)
    longest
    return (longest,)


@app.cell
def _(counted, lines, longest, torch):
    def pool(tokens):
        return (tokens.softmax(0) * tokens).sum(0)

    lengths, programs, worst = range(2, longest.value + 1), [0], 0.0
    for _length in lengths:
        _tokens = torch.randn(_length, 12)
        with counted() as _work:
            _pooled = pool(_tokens.to("tpu")).cpu()
        programs.append(programs[-1] + _work.programs)
        worst = max(worst, (_pooled - pool(_tokens)).abs().max().item())
    lines({"New programs so far": programs[1:]}, lengths, xlabel="Length", ylabel="Programs")
    return lengths, pool, programs, worst


@app.cell(hide_code=True)
def _(lengths, mo, programs, worst):
    mo.md(f"{len(lengths)} lengths took {programs[-1]} new programs, and were within {worst:.1g} of the CPU.")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Why did that compile?

    `explain_compiles` gives the line that needed each program, and how the program differs from the nearest
    earlier one. Here a change of dtype is the cause.
    """)


@app.cell
def _(pool, text, torch):
    for _dtype in (torch.float32, torch.bfloat16):
        pool(torch.ones(5, 12, dtype=_dtype).to("tpu")).cumsum(0).cpu()
    text(*torch.tpu.explain_compiles()[-2:])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The disk cache

    A second process loads what the first compiled. This script runs twice with an empty cache of its own. It
    uses the CPU plugin everywhere, since only one process can hold a chip.
    """)


@app.cell(hide_code=True)
def _(listing):
    listing("scripts/one_step.py")


@app.cell
def _(json, python, table, tempfile):
    with tempfile.TemporaryDirectory() as _cache:
        first, second = (
            json.loads(python("scripts/one_step.py", SYSTOLIC_CACHE_DIR=_cache, SYSTOLIC_PLUGIN="cpu"))
            for _ in range(2)
        )
    _keys = ("compiles", "compile_seconds", "disk_hits")
    table(["", "First process", "Second process"], [(f"`{key}`", first[key], second[key]) for key in _keys])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    The cache is on by default. `systolic cache info` says where it is, and `systolic cache clear` empties it.
    """)


if __name__ == "__main__":
    app.run()
