import pytest

import distcap
from tests.support.jobs import make_texts, write_jsonl

HOSTILE = "</div><script>alert(1)</script> [bold red]x[/] \x1b[2J\x07 $\\frac$ {{ 7 * 7 }} :smile: é日本"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """A made-up output's tokenizer would be looked for there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def texts():
    return [HOSTILE, "", *make_texts(80)]


@pytest.fixture(scope="session")
def run(tiny_model, texts, tmp_path_factory):
    """One sequence a document, from a file whose name is markup too."""
    folder = tmp_path_factory.mktemp("views")
    distcap.run(
        {
            "output": folder / "run",
            "model": {"name": tiny_model},
            "data": {
                "source": write_jsonl(folder / "<i>$x$.jsonl", texts),
                "shuffle": False,
                "max_docs": 500,
            },
            "tokens": {"mode": "truncate", "bos": True},
            "capture": {"hooks": ["resid_post.*", {"site": "mlp_gate.1", "store": "sign"}, "loss"]},
            "shards": {"size": "100kB"},
        }
    )
    return folder / "run"
