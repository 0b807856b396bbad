"""What the engine asks of the operating system, beyond files."""

import errno
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

_AT_FDCWD, _EXCHANGE = -100, 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP are both 2
_CANNOT_EXCHANGE = {
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV),
    *(errno.EBUSY, errno.EPERM, errno.EACCES),
}


def exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one atomic step. False if that cannot be done there, as on NFS."""
    import ctypes

    libc, first, second = ctypes.CDLL(None, use_errno=True), os.fsencode(a), os.fsencode(b)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(first, second, _EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _CANNOT_EXCHANGE:
        raise OSError(code, os.strerror(code))
    return not failed


def is_mount_point(path: Path) -> bool:
    """Bind mounts included, which `os.path.ismount` misses and which no rename can cross."""
    with suppress(OSError):
        escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
        if any(line.split(b" ")[4] == escaped for line in mounts):
            return True
    return os.path.ismount(path)


def boot_id() -> str:
    """A name for this machine's page cache: it changes when what was only cached is lost."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{os.uname().nodename} {os.stat('/dev').st_ctime_ns}"  # /dev is made at each boot


def resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
