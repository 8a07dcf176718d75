from tests.support.splicing import lossy_sae, tiny  # noqa: F401
