"""The folder of an adapt job. Every file appears whole, and an adapter's result.json comes last."""

import io
import re
from collections.abc import Mapping

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from distcap.errors import DistcapError, FailureError
from distcap.format.names import ADAPT_PLAN_PATH
from distcap.format.plan.job_plan import find_plan
from distcap.format.records import DamageError, R, find_record
from distcap.format.tensor_headers import read_safetensors_header
from distcap.job.fingerprint import differences
from distcap.job.schema import Job
from distcap.recipes.adapt.records import AdapterResult, AdaptPlan, AdaptResults, TrainingState
from distcap.storage.opening import open_folder

_RESULTS = "results.json"
_WEIGHTS = "adapter_model.safetensors"


def adapter_folder(lora_rank: int) -> str:
    return f"lora-{lora_rank}"


def _checkpoint_path(lora_rank: int) -> str:
    return f"{adapter_folder(lora_rank)}/checkpoint.safetensors"


class AdaptOutput:
    def __init__(self, job: Job) -> None:
        self.folder = open_folder(job.output, job.run.output_options, job.run.retry_seconds)

    def find_plan(self) -> AdaptPlan | None:
        """None if the folder is free to take."""
        try:
            if find_plan(self.folder) is not None:
                raise DistcapError(f"{self.folder.name} holds a capture job. Choose a new output.")
        except DistcapError:
            # Asked second, since another rank may write the plan at any moment.
            if not self.folder.exists(ADAPT_PLAN_PATH):
                raise
        return self._record(AdaptPlan, ADAPT_PLAN_PATH)

    def claim(self, plan: AdaptPlan) -> AdaptPlan:
        """The plan to obey: this one, or that of a rank which was quicker."""
        if self.folder.create(ADAPT_PLAN_PATH, plan.to_bytes(indent=1)):
            return plan
        winner = self.find_plan()
        assert winner is not None
        self.require_job(winner, plan.fingerprint, plan.job)
        return winner

    def require_job(self, plan: AdaptPlan, fingerprint: str, settings: Mapping[str, object]) -> None:
        if plan.fingerprint != fingerprint:
            keys = "; ".join(differences(plan.job, settings))
            raise DistcapError(f"{self.folder.name} holds another job ({keys}). Choose a new output.")

    def results(self) -> dict[int, AdapterResult]:
        """Of the finished adapters, whichever launch trained them."""
        matches = (re.fullmatch(r"lora-([1-9]\d*)", name) for name in self.folder.names(""))
        lora_ranks = sorted(int(match[1]) for match in matches if match)
        found = {r: self._record(AdapterResult, f"{adapter_folder(r)}/result.json") for r in lora_ranks}
        return {
            rank: result
            for rank, result in found.items()
            if result is not None and self.folder.exists(f"{adapter_folder(rank)}/{_WEIGHTS}")
        }

    def save_adapter(self, lora_rank: int, files: Mapping[str, bytes], state: TrainingState) -> None:
        name = adapter_folder(lora_rank)
        result = AdapterResult.of(name, state).to_bytes(indent=1)
        for file, content in {**files, "result.json": result}.items():
            self.folder.replace(f"{name}/{file}", content)
        self.folder.remove(_checkpoint_path(lora_rank))

    def save_results(self, plan: AdaptPlan) -> None:
        results = AdaptResults(job=plan.job, lora_ranks=self.results())
        self.folder.replace(_RESULTS, results.to_bytes(indent=1))

    def save_checkpoint(self, lora_rank: int, tensors: dict[str, Tensor], state: TrainingState) -> None:
        """One file, so that the weights, the optimiser and the position in the data always agree."""
        content = safetensors.torch.save(tensors, {"progress": state.model_dump_json()})
        self.folder.replace(_checkpoint_path(lora_rank), content)

    def find_checkpoint(self, lora_rank: int) -> tuple[dict[str, Tensor], TrainingState] | None:
        path = _checkpoint_path(lora_rank)
        content = self.folder.read_if_present(path)
        if content is None:
            return None
        try:
            tensors = safetensors.torch.load(content)
            header = read_safetensors_header(io.BytesIO(content))
            return tensors, TrainingState.model_validate_json(header["__metadata__"]["progress"])
        except (SafetensorError, KeyError, ValueError):
            raise FailureError(
                f"{self.folder.where(path)} is damaged. Delete it to train that adapter from the start."
            ) from None

    def _record(self, kind: type[R], path: str) -> R | None:
        try:
            return find_record(kind, self.folder, path)
        except DamageError:
            raise FailureError(
                f"{self.folder.where(path)} is damaged. Restore it, or choose a new output."
            ) from None
