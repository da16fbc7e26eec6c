"""A `torch.export` program as StableHLO and safetensors, and back. docs/export.md has the format."""
