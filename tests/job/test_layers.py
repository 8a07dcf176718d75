import pytest

from distcap.errors import DistcapError
from distcap.job.schema import Job
from distcap.model.sites.choosing import layers_named


def sites(tmp_path, hooks="[]", overrides=()):
    text = f"output: out\nmodel: {{name: m}}\ndata: {{source: x.txt}}\ncapture:\n  hooks: {hooks}\n"
    (tmp_path / "job.yaml").write_text(text)
    return [(hook.site, hook.store) for hook in Job.from_file(tmp_path / "job.yaml", overrides).capture.hooks]


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ("resid_post.0,2,4", [("resid_post.0,2,4", None)]),
        ("[resid_post.0,2-3, -1, mlp_in.1,2]", [("resid_post.0,2-3,-1", None), ("mlp_in.1,2", None)]),
        ("[{site: mlp_gate.0,2, store: sign}]", [("mlp_gate.0,2", "sign")]),
    ],
)
def test_a_list_of_layers_survives_yamls_commas(tmp_path, hooks, expected):
    assert sites(tmp_path, hooks) == expected
    assert sites(tmp_path, overrides=[f"capture.hooks={hooks}"]) == expected


@pytest.mark.parametrize(
    ("text", "layers"), [("4,0,2", [0, 2, 4]), ("0-2,1,-1", [0, 1, 2, 5]), ("*", [*range(6)]), ("-6", [0])]
)
def test_layers_come_once_each_and_in_order(text, layers):
    assert layers_named(f"mlp_in.{text}", text, 6, "m") == layers


@pytest.mark.parametrize(
    ("text", "message"), [("0,6", "out of range"), ("0,", "needs a layer"), ("0,3-1", "lower one first")]
)
def test_one_bad_layer_refuses_the_list(text, message):
    with pytest.raises(DistcapError, match=message):
        layers_named(f"mlp_in.{text}", text, 6, "m")
