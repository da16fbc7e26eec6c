"""The `systolic` command."""

import argparse
import sys
from collections.abc import Sequence

from torch_systolic import _C


def _cache(action: str) -> None:
    directory, entries, size, limit = _C.disk_cache(action == "clear")
    if not directory:
        print("The disk cache is off. SYSTOLIC_CACHE_DIR names a directory for it.")
    elif action == "clear":
        print(f"Removed {entries} programs ({size / 2**20:.1f} MB) from {directory}")
    else:
        print(f"directory  {directory}")
        print(f"programs   {entries}")
        print(f"size       {size / 2**20:.1f} MB of {limit >> 20} MB")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="systolic", description='Tools for PyTorch\'s "tpu" device.')
    commands = parser.add_subparsers(dest="command", required=True)
    cache = commands.add_parser("cache", help="show or empty the disk cache of compiled programs")
    cache.add_argument("action", choices=["info", "clear"])
    arguments = parser.parse_args(argv)
    try:
        _cache(arguments.action)
    except (RuntimeError, ValueError) as error:
        print(f"systolic: {error}", file=sys.stderr)
        return 1
    return 0
