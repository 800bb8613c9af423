"""Say what a file is, when it does not begin with a record."""

_UNPACK, _CONVERT, _DOWNLOAD = "Unpack it first.", "Convert it first.", "Download the data again."
_SIGNATURES = {
    b"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull`."),
    b"/annex/objects/": ("a git-annex pointer", "Run `git annex get`."),
    b"\x89HDF": ("HDF5", "Read it with load_hdf5."),
    b"<!doctype html": ("a web page", _DOWNLOAD),
    b"<html": ("a web page", _DOWNLOAD),
    b"<?xml": ("XML, perhaps a server's error message", _DOWNLOAD),
    b"PAR1": ("Parquet", _CONVERT),
    b"\x93NUMPY": ("a NumPy array", _CONVERT),
    b"PK\x03\x04": ("a zip archive", _UNPACK),
    b"\x1f\x8b\x08": ("compressed twice", _UNPACK),
    b"BZh": ("compressed with bzip2", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _UNPACK),
}
_TAR_MARK = slice(257, 262)


def recognise(head: bytes) -> tuple[str, str] | None:
    """Returns the kind of file and what to do with it, if it is a well-known one."""
    if head[_TAR_MARK] == b"ustar":
        return "a tar archive", _UNPACK
    for signature, known in _SIGNATURES.items():
        if head[: len(signature)].lower() == signature.lower():
            return known
    return None
