"""`latentd fetch`: fills the hub's cache, for a machine that will have no network."""

from huggingface_hub import constants

from pipelines.checkpoints import hub
from pipelines.errors import ModelError
from pipelines.families.registry import TOKENIZER_REPOSITORIES
from server.config.settings import Settings
from server.registry.model_registry import ModelRegistry


def fetch(settings: Settings) -> None:
    """Download what the named model needs, or every tokenizer if none is named."""
    registry = ModelRegistry(settings)  # which downloads the model
    failures = []
    if settings.serves_demo:
        for kind in TOKENIZER_REPOSITORIES:
            try:
                print(f"The {kind} tokenizer: {hub.tokenizer(kind)}")
            except ModelError as error:  # the other may still come
                failures.append(error)
    else:
        print(f"{registry.default.name} has all that it needs.")
    if failures:
        raise failures[0]
    print(f"For another machine, copy {constants.HF_HUB_CACHE} to its HF_HUB_CACHE.")
