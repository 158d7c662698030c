"""Creates a conda-forge environment where there is no conda client.

usage: conda_create.py PREFIX PACKAGE...
"""

import asyncio
import sys

import rattler  # type: ignore[import-not-found]


async def create(prefix: str, packages: list[str]) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], sys.argv[2:]))
