# The notebooks run during the build, so it compiles the extension first. To spare it PyTorch's CUDA build,
# set PIP_EXTRA_INDEX_URL, as the README gives it, among the project's environment variables.
version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.11"
  jobs:
    build:
      html:
        - make docs
        - mkdir -p "$READTHEDOCS_OUTPUT"
        - cp -r build/site "$READTHEDOCS_OUTPUT/html"
