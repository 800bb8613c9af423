"""Name a draft after its writer, so that others can tell whether it was abandoned.

A free lock does not prove that. Lustre's `localflock` and NFS's `nolock` keep locks within a node.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import time
from pathlib import Path

_TAG = re.compile(r"-([0-9a-f]{12})-([0-9]{1,9})-[0-9a-f]+\Z")
_ABANDONED_SECONDS = 24 * 3600
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def new_tag() -> str:
    """Returns an unused ending for a draft's name, which names this node and process."""
    return f"{_node()}-{os.getpid()}-{secrets.token_hex(4)}"


def is_abandoned(draft: Path) -> bool:
    """Tells whether a draft's writer is known to have ended, or has not written for a day.

    The caller holds the lock, which is all that can be asked for a draft without a tag.
    """
    tag = _TAG.search(draft.name)
    if tag is None or (tag[1] == _node() and not _is_running(int(tag[2]))):
        return True
    oldest_live = time.time() - _ABANDONED_SECONDS
    try:
        parts = (part for group in ([draft], draft.rglob("*")) for part in group)
        return all(part.lstat().st_mtime < oldest_live for part in parts)
    except OSError:  # Someone is at work in it.
        return False


def _node() -> str:
    name = socket.gethostname()
    with contextlib.suppress(OSError):  # Containers on different nodes may have the same name.
        name += _BOOT_ID.read_text()
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # This sends no signal.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
