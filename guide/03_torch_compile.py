import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # torch.compile

    Eager mode already fuses, so `torch.compile` hardly changes what the device runs. It takes away the host's
    cost of recording each operator. That matters when the operators are many and small.
    """)


@app.cell
def _():
    import timeit

    import marimo as mo
    import torch
    from torch import nn

    import torch_systolic  # noqa: F401
    from helpers import bars, counted, table

    return bars, counted, mo, nn, table, timeit, torch


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The same result, for less work on the host

    No backend needs naming. The first call traces and compiles, and later calls replay what it captured.
    """)


@app.cell
def _(mo):
    depth = mo.ui.slider(1, 7, value=6, label="Layers", show_value=True)
    depth
    return (depth,)


@app.cell
def _(bars, depth, nn, timeit, torch):
    torch.compiler.reset()  # Forget the models of earlier positions of the slider.
    torch.manual_seed(0)
    _layers = [nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24), nn.GELU()) for _ in range(depth.value)]
    model = nn.Sequential(*_layers).to("tpu")
    compiled = torch.compile(model)
    x = torch.randn(8, 24).to("tpu")

    with torch.no_grad():
        difference = (compiled(x).cpu() - model(x).cpu()).abs().max().item()
        microseconds = {
            name: 1e6 * min(timeit.repeat(lambda call=call: call(x).cpu(), number=1, repeat=200))
            for name, call in {"Eager": model, "Compiled": compiled}.items()
        }
    bars(microseconds, xlabel="Microseconds for the best of 200 calls")
    return compiled, difference, x


@app.cell(hide_code=True)
def _(difference, mo):
    mo.md(f"The two results differ by at most {difference:.1g}. The times are this machine's.")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## It still fuses with its neighbours

    A compiled call is recorded like an operator. The compiled forward and backward passes, an eager loss and
    an eager optimizer are one launch.
    """)


@app.cell
def _(compiled, counted, table, torch, x):
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.01)
    with counted() as step:
        optimizer.zero_grad()
        compiled(x).square().mean().backward()
        optimizer.step()
    table(["Launches in a training step"], [[step.launches]])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Branches

    Python's `if` on a tensor breaks the graph, and the host waits for the condition. `torch.cond` becomes a
    branch inside the program.
    """)


@app.cell
def _(counted, table, torch, x):
    def with_if(t):
        return t.cos() if t.sum() > 0 else t.sin()

    def with_cond(t):
        return torch.cond(t.sum() > 0, lambda t: t.cos(), lambda t: t.sin(), (t,))

    branches = {}
    for _function in (with_if, with_cond):
        with counted() as _work:
            _total = torch.compile(_function)(x).sum().item()
        branches[_function.__name__] = (_total, _work.launches)
    table(["Function", "Sum", "Launches"], [(f"`{name}`", *row) for name, row in branches.items()])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    `torch.compile(..., fullgraph=True)` turns each graph break into an error, which is the quick way to find
    them.
    """)


if __name__ == "__main__":
    app.run()
