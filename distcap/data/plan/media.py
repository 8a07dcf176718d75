"""Plans images and sound: their kind, their column, and the model's processor."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.columns import listed_columns, matching
from distcap.data.formats.reader import MEDIA_COLUMNS, Fields, warn_once
from distcap.data.plan.conflicts import given_keys, refuse_given
from distcap.data.sources.listed_files import ListedFile
from distcap.data.sources.listing import shown
from distcap.data.sources.names import media_kind_of
from distcap.data.stream.cells.media import holds_bytes
from distcap.data.stream.processors import STEPS_A_SECOND, Processor, processor_class, processor_digests
from distcap.data.stream.tokens.tokenizer import pin_tokenizer
from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import MediaKind, MediaPlan
from distcap.format.plan.model_plan import ModelPlan, Pinned
from distcap.job.schema import Job, lent_to
from distcap.storage.retry import describe, retrying

_WORDS = {"tokens": "text", "images": "images", "audio": "sound"}
_DEFAULT_SECONDS = 30
_USUAL_PATCH = 32  # The stride of a convolutional network's last map.
_TRIED_SIZES = ((224, 224), (500, 200), (300, 700))
_AST_STEPS_A_SECOND = 100


def media_kind(job: Job, model: ModelPlan | None) -> MediaKind | None:
    """The model decides where the job does not."""
    kind, takes = job.data.kind, model.takes if model else "tokens"
    if kind == "auto":
        return None if takes == "tokens" else takes
    if kind != "images" and kind != "audio":
        return None
    if model is None:
        raise DistcapError(f"data.kind={kind} needs a model to prepare them for. Set model.name.")
    if takes != kind:
        raise DistcapError(
            f"{model.name} takes {_WORDS[takes]}, not {_WORDS[kind]}",
            key="data.kind",
            remedy="Name a model that does, or give it arrays with data.kind=arrays.",
        )
    return kind


def check_media_keys(job: Job, kind: MediaKind) -> None:
    reason, keys = f"the documents are {_WORDS[kind]}", job.tokens
    refuse_given(job.data, "data", ["text_unit"], reason)
    allowed = {"tokenizer", "mode", "overflow", *(("length", "min_length") if kind == "audio" else ())}
    refuse_given(keys, "tokens", [key for key in given_keys(keys) if key not in allowed], reason)
    if keys.mode == "pack" or (keys.mode == "chunk" and kind == "images"):
        raise DistcapError(f"tokens.mode={keys.mode} does not apply: {reason}. Remove it.")
    if keys.mode == "chunk":
        refuse_given(keys, "tokens", ["overflow"], "tokens.mode=chunk keeps all of a sound file")
    if job.adapt is not None:
        raise DistcapError(f"adapt trains on text, and {reason}. Name a language model.")


def media_column(job: Job, names: Sequence[str], records: Sequence[Fields]) -> str:
    """The one column that holds files of the job's kind."""
    kind = job.data.kind

    def holds(value: Any) -> bool:
        path = value.get("path") if isinstance(value, dict) else value
        if isinstance(path, str) and (named := media_kind_of(path)):
            return named == kind
        return isinstance(value, ListedFile) or holds_bytes(value)

    found = [name for name in names if any(holds(fields.get(name)) for fields in records)]
    if usual := matching(MEDIA_COLUMNS[kind], found):
        return usual
    if len(found) == 1:
        return found[0]
    doubt = "it is not clear which holds" if found else "none seems to hold"
    raise DistcapError(
        f"{shown(job.data)} has the columns {listed_columns(names)}, and {doubt} the {_WORDS[kind]} that "
        "the model takes",
        key="data.column",
        remedy="Name a column of files' bytes or paths.",
    )


def plan_media(job: Job, model: ModelPlan, kind: MediaKind) -> MediaPlan:
    require_extra(kind, f"reading {_WORDS[kind]}")
    loaded, origin = _load_processor(job, model, kind)
    # The classes that need torchvision each have a twin that does not, with the same settings.
    name = type(loaded).__name__.removesuffix("Fast").removesuffix("Pil") + (
        "Pil" if kind == "images" else ""
    )
    if processor_class(name) is None:
        raise DistcapError(
            f"{type(loaded).__name__} is not one of transformers' own processors of {_WORDS[kind]} that need "
            "neither torchvision nor torchaudio",
            key=_processor_key(job),
            remedy="Name another processor in tokens.tokenizer, or prepare arrays for data.kind=arrays.",
        )
    plan = MediaPlan(processor=name, settings=json.loads(loaded.to_json_string()), origin=origin, length=1)
    return _for_images(plan, model, job) if kind == "images" else _for_sound(plan, loaded, job)


def _for_images(plan: MediaPlan, model: ModelPlan, job: Job) -> MediaPlan:
    from PIL import Image

    processor, patch = Processor(plan), model.patch or _USUAL_PATCH
    blanks = [Image.new("RGB", size) for size in _TRIED_SIZES]
    if problem := _why_not_one_shape([processor.model_inputs(blank) for blank in blanks]):
        raise DistcapError(
            f"{plan.processor.removesuffix('Pil')} {problem}, but a position must always mean one place",
            key=_processor_key(job),
            remedy="Save a processor that resizes or crops to one size, and name its folder in "
            "tokens.tokenizer, or prepare arrays for data.kind=arrays.",
        )
    pixels = processor(blanks[0])
    length = math.prod(max(1, side // patch) for side in pixels.shape[-2:])
    return plan.model_copy(update={"length": length, "input_bytes": pixels.nbytes})


def _why_not_one_shape(outputs: list[list[NDArray[Any]]]) -> str | None:
    """The model is given the pixels alone, so a mask that hides padding would be lost."""
    shapes = sorted({pixels.shape for pixels, *_ in outputs})
    if len(shapes) > 1:
        return f"makes {list(shapes[0])} of one image and {list(shapes[-1])} of another"
    if len(shapes[0]) != 3 or not all(np.all(mask == 1) for _, *rest in outputs for mask in rest):
        return "pads, tiles or lays out an image by its proportions"
    return None


def _processor_key(job: Job) -> str:
    return "tokens.tokenizer" if job.tokens.tokenizer else "model.name"


def _for_sound(plan: MediaPlan, loaded: Any, job: Job) -> MediaPlan:
    keys, rate = job.tokens, int(loaded.sampling_rate)
    window = getattr(loaded, "n_samples", None) or getattr(loaded, "nb_max_samples", None)
    if plan.processor == "ASTFeatureExtractor":
        window = loaded.max_length * rate // _AST_STEPS_A_SECOND
    most = window // (rate // STEPS_A_SECOND) if window else None
    length = keys.length or most or _DEFAULT_SECONDS * STEPS_A_SECOND
    if most and length > most:
        raise DistcapError(
            f"the model takes {most / STEPS_A_SECOND:g} seconds, which is {most:,} steps of 20 ms",
            key="tokens.length",
            remedy="Lower it, and set tokens.mode=chunk to keep all of a longer file.",
        )
    if max(2, keys.min_length) > length:
        raise DistcapError(
            f"tokens.length: {length} steps of 20 ms are fewer than 2, or than tokens.min_length. Raise it."
        )
    rows = JobRows.of(job)
    if moved := rows.moved_by(keys.overflow):
        warn_once(
            f"tokens.overflow={keys.overflow} moves positions={moved} onto other frames in each file that it "
            "cuts. The manifest counts those as truncated; drop or error would avoid it."
        )
    safe = "error" if rows.moved_by("keep_start") else "keep_start"
    overflow = safe if keys.overflow == "auto" else keys.overflow
    settled = {"length": length, "mode": keys.mode or "truncate", "overflow": overflow}
    plan = plan.model_copy(update=settled | {"rate": rate, "window": window})
    silence = np.zeros(length * (rate // STEPS_A_SECOND), np.float32)
    return plan.model_copy(update={"input_bytes": Processor(plan)(silence).nbytes})


def _load_processor(job: Job, model: ModelPlan, kind: MediaKind) -> tuple[Any, Pinned | None]:
    if (lent := lent_to(job).tokenizer) is not None:
        return processor_within(lent), None
    config = getattr(lent_to(job).module, "config", None)
    assert job.model is not None
    options = job.model.hub_options
    if job.tokens.tokenizer:
        (name, revision), options = pin_tokenizer(job.tokens.tokenizer, job), {}
    elif job.model.loader is None:
        name, revision = model.name, model.revision
    elif own := getattr(config, "name_or_path", ""):  # A lent module, and where it was loaded from.
        name, revision = pin_tokenizer(own, job)
        revision = getattr(config, "_commit_hash", None) or revision
    else:
        raise DistcapError(
            "the model brings no processor",
            key="tokens.tokenizer",
            remedy="Name a Hub id or folder that has one, or pass one to distcap.capture as `tokenizer`.",
        )
    from transformers import AutoFeatureExtractor, AutoImageProcessor

    auto: Any = AutoImageProcessor if kind == "images" else AutoFeatureExtractor
    backend = {"backend": "pil"} if kind == "images" else {}
    try:
        loaded = retrying(
            f"fetching the processor of {name}",
            lambda: auto.from_pretrained(
                name, revision=revision, trust_remote_code=False, **options, **backend
            ),
            job.run.retry_seconds,
        )
    except DistcapError:
        raise
    except Exception as error:  # The library raises many kinds for a folder that holds no processor.
        raise DistcapError(
            f"cannot load a processor of {_WORDS[kind]} from {name} ({describe(error)})",
            key=_processor_key(job),
            remedy="Save one beside the model, or name a Hub id or folder that has one in tokens.tokenizer.",
        ) from None
    if not Path(name).is_absolute():
        return loaded, Pinned(name=name, revision=revision)
    folder = Path(name, options.get("subfolder", ""))
    return loaded, Pinned(name=str(folder), revision=None, files=processor_digests(folder))


def processor_within(given: Any) -> Any:
    """CLIP's and Whisper's processors hold a tokenizer too."""
    return getattr(given, "image_processor", None) or getattr(given, "feature_extractor", None) or given
