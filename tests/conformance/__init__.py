"""PyTorch's own databases of operators, modules and optimizers, run on the device and on the CPU.

`python -m conformance`, which `make coverage` calls, runs every case. test_conformance.py runs a slice.
"""
