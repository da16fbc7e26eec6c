#!/usr/bin/env bash
# Installs the last commit from its git URL, with build isolation, into a new environment, and uses it there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
env/bin/python -m pip install --quiet --no-compile numpy "git+file://$root"
export SYSTOLIC_CACHE_DIR=$scratch/cache SYSTOLIC_FALLBACK=error
env/bin/python -c '
import torch, torch_systolic
model = torch.nn.Linear(4, 1).to("tpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(50):
    optimizer.zero_grad()
    loss = (model(torch.ones(8, 4, device="tpu")) - 3).square().mean()
    loss.backward()
    optimizer.step()
assert loss.item() < 1e-6, loss
'
SYSTOLIC_PLUGIN=cpu env/bin/python -c 'import torch; assert torch.ones(3, device="tpu").sum().item() == 3'
env/bin/systolic cache info
echo "The installed package works."
