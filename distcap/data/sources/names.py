"""What a file's name says: its format, its split, and whether it is data at all."""

import logging
import os
import re
from collections.abc import Sequence
from posixpath import splitext

from distcap.errors import DistcapError
from distcap.format.names import LOGS, PLAN_PATH, RECEIPTS, SHARDS
from distcap.format.plan.data_plan import Format, MediaKind
from distcap.job.keys.data import DataKeys

_log = logging.getLogger(__name__)

JSON_LINES = ("jsonl", "ndjson", "jsonlines")
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.I)
_RECEIPT = re.compile(rf"(.*)/{RECEIPTS}/(lanes/)?(train|validation)-\d{{5,9}}[/.]")
_EXTENSIONS: dict[Format, str] = {
    "json": "jsonl json ndjson jsonlines",
    "csv": "csv",
    "tsv": "tsv tab",
    "text": "txt text",
    "parquet": "parquet pq",
    "arrow": "arrow feather",
    "npy": "npy",
    "hdf5": "h5 hdf5",
    "xlsx": "xlsx xlsm",
    "fasta": "fasta fa faa fna ffn fas",
    "webdataset": "tar tgz",
}
_MEDIA_EXTENSIONS: dict[MediaKind, str] = {
    "images": "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2 heic heif",
    "audio": "wav wave flac mp3 ogg oga opus aif aiff au",
}
_MEDIA_KINDS = {extension: kind for kind, names in _MEDIA_EXTENSIONS.items() for extension in names.split()}
_FORMATS = {extension: format_ for format_, names in _EXTENSIONS.items() for extension in names.split()}
_METADATA_FILES = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(state|config|dataset_info|dataset_infos|dataset_dict)\.json|cache-\w+\.arrow",
    re.I,
)
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval",
}


def is_named_compressed(name: str) -> bool:
    return bool(_COMPRESSION.search(name))


def extension(name: str) -> str:
    """In lower case, without a URL's query or the extension of a compression."""
    base = re.sub(r"\?[^/]*=.*", "", name).rpartition("/")[2].lower()
    base = _COMPRESSION.sub("", base)
    return base.rpartition(".")[2] if "." in base else ""


def media_kind_of(name: str) -> MediaKind | None:
    ending = name.rpartition(".")[2].lower() if "." in name else ""
    # Outside a URL, a question mark may well be part of the name.
    if "?" in name and (name.lower().startswith("http") or ending not in _MEDIA_KINDS):
        ending = extension(name)
    return _MEDIA_KINDS.get(ending)


def other_model(kind: MediaKind) -> str:
    example = "facebook/dinov2-small" if kind == "images" else "openai/whisper-tiny"
    return f"Name a model of {'images' if kind == 'images' else 'sound'}, such as {example}"


def is_beside_the_data(name: str) -> bool:
    base = name.rpartition("/")[2]
    return base.lower() in ("thumbs.db", "desktop.ini") or bool(_METADATA_FILES.fullmatch(base))


def format_of(name: str, data: DataKeys) -> Format | None:
    if data.kind == "bytes":
        return "bytes"
    if data.format != "auto":
        return data.format
    return "text" if data.text_unit == "file" else _FORMATS.get(extension(name))


def data_files(names: Sequence[str], data: DataKeys, where: str) -> list[str]:
    """Those of a folder's files that hold the split's data. Names are relative to the folder."""
    if PLAN_PATH in names and any(name.partition("/")[0] in (SHARDS, RECEIPTS, LOGS) for name in names):
        raise _an_output(where)
    candidates, chosen = readable(names, data, where)
    # In a folder of code or checkpoints, `test` and `train` in a name mean something else.
    if data.split != "train" or not takes_any_file(data):
        chosen = _of_split(chosen, data.split, where)
    warn_of_left_out(candidates, chosen, where)
    return chosen


def refuse_receipts(locations: Sequence[str]) -> None:
    """A glob may reach into an output, whose receipts are JSON."""
    if receipt := next(filter(None, map(_RECEIPT.match, locations)), None):
        raise _an_output(receipt[1])


def _an_output(where: str) -> DistcapError:
    return DistcapError(
        f"{where} is a distcap output, whose files are not documents",
        key="data.source",
        remedy="Leave it out, or name its folder as the only source to read its sequences.",
    )


def takes_any_file(data: DataKeys) -> bool:
    return data.kind == "bytes" or data.text_unit == "file"


def readable(names: Sequence[str], data: DataKeys, where: str) -> tuple[list[str], list[str]]:
    """The files that may be data, and those of them that have a known format."""
    outputs = tuple(name.removesuffix(PLAN_PATH) for name in names if name.endswith(f"/{PLAN_PATH}"))
    names = [name for name in names if not name.startswith(outputs)]
    visible = [name for name in names if not re.search(r"(^|/)(\.|__\w+/|~\$)", name)]
    candidates = [name for name in visible if not _METADATA_FILES.fullmatch(name.rpartition("/")[2])]
    known = candidates if takes_any_file(data) else _of_a_known_format(candidates, data)
    if not known and outputs and not candidates:
        raise _an_output(f"{where.rstrip('/')}/{outputs[0].rstrip('/')}")
    if not known and (media := next(filter(media_kind_of, candidates), None)):
        raise DistcapError(
            f"{where} holds no data file that this model takes, only such as {media}",
            key="data.source",
            remedy=f"{other_model(media_kind_of(media) or 'images')}, or set data.kind=bytes for raw bytes.",
        )
    others = f", only such as {candidates[0]}" if candidates else ""
    if not known and data.kind in _MEDIA_EXTENSIONS:
        raise DistcapError(
            f"{where} holds no file that this model takes{others}",
            key="data.source",
            remedy=f"Convert them to one of {_MEDIA_EXTENSIONS[data.kind].replace(' ', ', ')}.",
        )
    if not known:
        raise DistcapError(
            f"data.source: {where} holds no data file{others}. The extensions are {', '.join(_FORMATS)}; "
            "for other files set data.format, data.text_unit=file or data.kind=bytes."
        )
    return candidates, known


def _of_a_known_format(names: list[str], data: DataKeys) -> list[str]:
    present = set(names)
    # `xz -k` leaves the same documents twice.
    names = [name for name in names if not (name.endswith((".bz2", ".xz")) and splitext(name)[0] in present)]
    if data.format != "auto":
        endings = _EXTENSIONS.get(data.format, "bin").split()
        return [name for name in names if extension(name) in endings] or names
    known = [name for name in names if format_of(name, data)]
    if data.kind in _MEDIA_EXTENSIONS:
        known = [
            name
            for name in names
            if format_of(name, data) not in (None, "text") or media_kind_of(name) == data.kind
        ]
        packed = [name for name in known if format_of(name, data) in (None, "parquet", "arrow", "webdataset")]
        return [name for name in packed if name.rpartition("/")[2] not in METADATA_NAMES] or known
    # A table is often made from the workbook, the FASTA file or the archive that lies beside it.
    for made_from in (("xlsx", "fasta", "webdataset"), ("webdataset",)):
        if chosen := [name for name in known if format_of(name, data) not in made_from]:
            return chosen
    return known


def warn_of_left_out(candidates: Sequence[str], chosen: Sequence[str], where: str) -> None:
    if left_out := sorted(set(candidates) - set(chosen)):
        _log.warning(
            "%s: leaving out files of another split or format (%s of them, such as %s). "
            "A glob reads exactly the files that it matches.",
            *(where, f"{len(left_out):,}", left_out[0]),
        )


def refuse_a_split(data: DataKeys, where: str) -> None:
    if data.split != "train":
        raise DistcapError(f"data.split is for Hub datasets and folders, and {where} names files. Remove it.")


def folders_of_split(folders: list[str], split: str, where: str) -> list[str]:
    """Of images or sound. Only the first folders to differ count: `train` beside `car` is a label."""
    start = os.path.commonprefix(folders).rfind("/") + 1  # noqa: RUF071
    tops = {folder: folder[: folder.find("/", start) + 1] for folder in folders}
    names = sorted(set(tops.values()))
    by_split = [named for usual in _SPLIT_WORDS if (named := _named(names, usual))]
    # Among many labels, `bullet_train` and `test_tube` are two more.
    are_many = 2 * sum(map(len, by_split)) >= len(names)
    bare = [name for name in names if re.fullmatch("|".join(_SPLIT_WORDS.values()), name[start:-1], re.I)]
    is_divided = by_split == [names] or (len(by_split) > 1 and (are_many or len(bare) > 1))
    if split == "train" and not is_divided:
        return folders
    chosen = set(_of_split(names, split, where))
    return [folder for folder in folders if tops[folder] in chosen]


def _mentions(path: str, split: str) -> bool:
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", path, re.I))


def _named(names: Sequence[str], split: str) -> list[str]:
    """A folder outweighs a file's own name: `test/train_stations.txt` is no training data."""

    def deciding_part(name: str) -> str:
        folder = name[: name.rfind("/") + 1]
        return folder if any(_mentions(folder, usual) for usual in _SPLIT_WORDS) else name

    is_usual = split in _SPLIT_WORDS
    return [name for name in names if _mentions(deciding_part(name) if is_usual else name, split)]


def _of_split(names: list[str], split: str, where: str) -> list[str]:
    if chosen := _named(names, split):
        return chosen
    others = [other for other in _SPLIT_WORDS if _named(names, other)]
    is_divided = {name for other in others for name in _named(names, other)} == set(names)
    if split == "train" and not is_divided:
        return names
    has = (
        f"It has {', '.join(others)}; set data.split"
        if others
        else "Its files name no split; remove data.split"
    )
    raise DistcapError(f"data.split: {where} has no split {split!r}. {has}.")
