"""Keep who may read and write a file when a new one takes its place."""

import contextlib
import os
import sys
from pathlib import Path

_ACL = "system.posix_acl_access"
_GROUP_BITS, _OTHER_BITS = 0o070, 0o007


def inherit_permissions(new: Path, old: Path) -> None:
    """Give `new` the mode of `old`, and its group, owner and ACL as far as this user may."""
    before = old.stat()
    mode = before.st_mode & 0o777
    with contextlib.suppress(OSError):  # Only its members may choose a group, and root an owner.
        os.chown(new, -1, before.st_gid)
        os.chown(new, before.st_uid, -1)
    if new.stat().st_gid != before.st_gid:  # Another group gets no more than everyone had.
        mode &= ~_GROUP_BITS | (mode & _OTHER_BITS) << 3
    elif sys.platform == "linux":
        with contextlib.suppress(OSError):  # Most files have no ACL.
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    if new.stat().st_mode & 0o777 != mode:  # File systems with one fixed mode refuse any chmod.
        new.chmod(mode)
