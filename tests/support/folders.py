"""What a folder holds, to compare it with another or with its earlier self."""


def contents(folder):
    """The bytes of each file at any depth, and None for each folder."""
    return {
        path.relative_to(folder): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
