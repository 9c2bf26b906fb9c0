"""How much memory this process may use."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line of `_MEMBERSHIP` names, which are none in version 2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@functools.cache
def get_memory_limit() -> float:
    """Return the physical memory in bytes, or a container's or a job's limit if that is less."""
    has_pages = hasattr(os, "sysconf")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_pages else math.inf
    return min([physical, *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limit of the process's control group, and of each group above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := _LIMIT_FILES.get(controller):
            root, relative = _CGROUP_ROOT / controller, Path(group.lstrip("/"))
            paths = (root / directory / name for directory in (relative, *relative.parents))
            texts = (path.read_text().strip() for path in paths if os.access(path, os.R_OK))
            yield from (int(text) for text in texts if text.isdigit())
