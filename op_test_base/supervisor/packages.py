"""Where a test file is imported from."""

from pathlib import Path


def package_root(path: Path) -> Path:
    """The folder from which a file is imported: its own, or the one that holds its top package."""
    folder = path.parent
    while (folder / "__init__.py").exists() and folder.name.isidentifier():
        folder = folder.parent
    return folder
