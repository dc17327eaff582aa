"""Downloads tokenizers into the image, so that a model from files needs no network."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.environ["HF_HOME"] = str(Path(__file__).with_name("huggingface"))  # read at import
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from pipelines.checkpoints import hub

    for kind in sys.argv[1].split():
        print(hub.tokenizer(kind))


if __name__ == "__main__":
    main()
