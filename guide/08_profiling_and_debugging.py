import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Profiling and debugging

    Operators run later than they are called, so a stopwatch around a line, or a traceback, can point at the
    wrong place. These tools point at the right one.

    | Question | In a block | For a script |
    |---|---|---|
    | Where does the time go? | `torch.profiler.profile()` | |
    | Which line reads or compiles? | `torch.tpu.summary()` | `systolic summary train.py` |
    | Where does the NaN begin? | `torch.tpu.find_nan()` | `systolic find-nan train.py` |
    | Does it match the CPU? | `torch.tpu.compare()` | `systolic compare train.py` |
    | Is the installation sound? | `torch.tpu.doctor()` | `systolic doctor` |
    """)


@app.cell
def _():
    import marimo as mo
    import torch
    from torch import nn

    import torch_systolic  # noqa: F401
    from helpers import bars, text

    return bars, mo, nn, text, torch


@app.cell
def _(nn, torch):
    model = nn.Sequential(nn.Linear(48, 96), nn.SiLU(), nn.Linear(96, 48)).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(40, 48)

    def step():
        optimizer.zero_grad()
        loss = model(batch.to("tpu")).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return (step,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The profiler

    PyTorch's profiler shows the device's stages as `tpu::` events. A cut's time includes its compiles and
    launches. The first run of this cell has a compile. Move the slider, and that is gone.
    `profile.export_chrome_trace` writes the same events as a timeline.
    """)


@app.cell
def _(mo):
    steps = mo.ui.slider(10, 100, step=10, value=20, label="Steps", show_value=True)
    steps
    return (steps,)


@app.cell
def _(bars, step, steps, torch):
    with torch.profiler.profile() as profile:
        for _ in range(steps.value):
            step().item()

    events = {each.key: each for each in profile.key_averages() if each.key.startswith("tpu::")}
    bars(
        {f"{name} ({each.count})": each.cpu_time_total / 1e3 for name, each in events.items()},
        xlabel="Milliseconds on the host, with the number of events in brackets",
        log=True,
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    To time a block yourself, call `torch.tpu.synchronize()` before each reading of the clock.

    ## Reads and compiles, by line

    A read in every step keeps the host from running ahead of the device. `summary` finds the ones that do not
    look like reads.
    """)


@app.cell
def _(step, text, torch):
    with torch.tpu.summary() as counts:
        for _ in range(10):
            if step() > 100:
                break
    text(counts)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The first NaN

    This function's value is finite, and its gradient is not: at a distance of zero, the square root's slope
    is infinite. `find_nan` stops at the first operator that gives a NaN.
    """)


@app.cell
def _(text, torch):
    points = torch.tensor([[3.0, 4.0], [0.0, 0.0]]).to("tpu").requires_grad_()
    first_nan = None
    try:
        with torch.tpu.find_nan():
            _squares = points * points
            _squares.sum(1).sqrt().sum().backward()
    except ArithmeticError as error:
        first_nan = str(error)
    text(first_nan)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A difference from the CPU

    `compare` runs each operator on the CPU too. This block finds a real difference: XLA flushes subnormal
    numbers to zero.
    """)


@app.cell
def _(text, torch):
    difference = None
    try:
        with torch.tpu.compare():
            torch.tensor([1.0, 1e-40]).to("tpu").log()
    except ArithmeticError as error:
        difference = str(error)
    text(difference)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Errors that depend on data

    A wrong shape raises at its call. An index out of range can be seen only when the program runs, so the
    next read raises, and names the line that recorded it. The device goes on working afterwards.
    """)


@app.cell
def _(nn, text, torch):
    embedding = nn.Embedding(10, 4).to("tpu")
    bad_index = None
    try:
        _vectors = embedding(torch.tensor([3, 12]).to("tpu"))
        _vectors.sum().item()
    except IndexError as error:
        bad_index = str(error)
    text(bad_index)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    To stop in a debugger at the call itself, set
    `torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING`.
    """)


if __name__ == "__main__":
    app.run()
