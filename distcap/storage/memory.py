"""A folder that exists only in this process's memory, for as long as something refers to it."""

from collections.abc import Sequence

from distcap.storage.folder import Buffer, FileInfo, Folder, StagedFile

Files = dict[str, bytes | bytearray]


class MemoryFolder(Folder):
    requests_at_once = 1

    def __init__(self, files: Files) -> None:
        super().__init__("memory", retry_seconds=0)
        self._files = files

    def view(self, path: str) -> memoryview:
        if path not in self._files:
            raise FileNotFoundError(self.where(path))
        return memoryview(self._files[path])

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        return bytes(self.view(path)[start:end])

    def _below(self, path: str) -> Files:
        root = path and f"{path}/"
        files = self._files.copy()  # Other threads add to it, and a copy is atomic.
        return {name.removeprefix(root): content for name, content in files.items() if name.startswith(root)}

    def entries(self, path: str, prefix: str = "") -> dict[str, FileInfo]:
        return {
            name.partition("/")[0]: FileInfo(0 if "/" in name else len(content), 0.0)
            for name, content in self._below(path).items()
            if name.startswith(prefix)
        }

    def exists(self, path: str) -> bool:
        return path in self._files or bool(self._below(path))

    def stage(self, path: str, expected_bytes: int) -> StagedFile:
        return _StagedBytes(self._files, path)

    def replace(self, path: str, content: bytes) -> None:
        self._files[path] = content

    def remove(self, path: str) -> None:
        self._files.pop(path, None)

    def move(self, path: str, target: str) -> None:
        self._files[target] = self._files.pop(path)

    def remove_tree(self, path: str) -> None:
        for name in self._below(path):
            self.remove(f"{path}/{name}".lstrip("/"))


class _StagedBytes(StagedFile):
    def __init__(self, files: Files, path: str) -> None:
        self._files, self._path = files, path
        self._content = bytearray()
        self._discarded = False

    def write(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self._content += buffer

    def sync(self) -> None:
        pass

    def publish(self) -> bool:
        if self._discarded:
            raise FileNotFoundError(self._path)
        return self._files.setdefault(self._path, self._content) is self._content

    def discard(self) -> None:
        self._discarded = True
