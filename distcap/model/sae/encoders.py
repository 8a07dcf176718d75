"""The SAEs that a job's hooks name: pinned for the plan, checked against their sites, and loaded."""

import logging

import torch

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import ModelPlan, Pinned
from distcap.job.schema import Job
from distcap.model.loading.pinning import pinned_files
from distcap.model.sae.autoencoder import Autoencoder
from distcap.model.sae.files import pin_sae
from distcap.model.sae.formats import read_autoencoder
from distcap.model.sites.choosing import Hook
from distcap.model.sites.structure import HEAD_SITES

_KEY = "capture.hooks"
_DEFAULT_K = 256
_log = logging.getLogger(__name__)


def pin_hook_saes(job: Job) -> dict[str, Pinned]:
    names = dict.fromkeys(hook.sae for hook in job.capture.hooks if hook.sae)
    return {name: pin_sae(name, None, job.run.retry_seconds, _KEY) for name in names}


def load_encoders(job: Job, plan: ModelPlan, device: torch.device) -> dict[str, Autoencoder]:
    """By the job's name for each, and without decoders. On the meta device it reads no weights."""
    saes = {}
    for name, pinned in plan.saes.items():
        files = pinned_files(pinned, job.run.retry_seconds, _KEY)
        sae = read_autoencoder(files, shapes_only=device.type == "meta", key=_KEY)
        sae.decoder = torch.empty(0)
        saes[name] = sae.to(device)
    return saes


def encoder_bytes(saes: dict[str, Autoencoder]) -> int:
    return sum(weight.nbytes for sae in saes.values() for weight in sae.buffers())


def latents_layout(name: str, hook: Hook, width: int, sae: Autoencoder) -> tuple[int, str]:
    """The width and store of a hook whose rows, before its SAE, are that wide."""
    place = hook.site_name or hook.point.module
    if hook.site in HEAD_SITES:
        raise DistcapError(
            f"{place} is a prediction, which no SAE encodes",
            key=_KEY,
            remedy="Name a site such as resid_post.6.",
        )
    if sae.width != width:
        raise DistcapError(
            f"{hook.sae} of {name!r} takes rows that are {sae.width:,} wide, but {place} is {width:,} wide",
            key=_KEY,
            remedy="Check the site and the model.",
        )
    sae.warn_of_other_rows(str(hook.sae), hook.site_name)
    if hook.store not in (None, "auto"):
        return sae.latents, hook.store
    k = sae.k or min(_DEFAULT_K, sae.latents)
    if hook.rows.pool and k < sae.latents:
        _log.warning(
            "capture.hooks: %r keeps only the %d largest latents of each pooled row, which has those of all "
            "its tokens. Give the hook a store of topk:K: K as large as the latents that fire in a document "
            "loses none, and neither does topk:%d.",
            *(name, k, sae.latents),
        )
    return sae.latents, f"topk:{k}"
