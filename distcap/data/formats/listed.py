"""Reads a plan's listing of images or sound files as records. It opens none of them."""

from collections.abc import Iterator

from distcap.data.formats.reader import MEDIA_COLUMNS, PieceReader, RawRecord
from distcap.data.sources.listed_files import listed_in
from distcap.data.sources.names import media_kind_of


class ListedReader(PieceReader):
    def records(self) -> Iterator[RawRecord]:
        files = listed_in(self.file.planned)
        column = MEDIA_COLUMNS[media_kind_of(self.file.name) or "images"]
        self._rows = range(len(files))
        for file in files[self.row :]:
            self.row += 1
            yield file.columns | {column: file}, len(file.name)
