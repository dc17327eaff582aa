"""The images' entry point: gives the hub's cache the image's tokenizers, then becomes latentd."""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def seed(cache: Path) -> None:
    """At each start, because a bind mount or an emptyDir hides what the image has there."""
    for repository in Path(__file__).parent.glob("huggingface/hub/models--*"):
        target = cache / repository.name
        if not target.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=cache) as scratch:  # other containers may share the cache
                copy = Path(scratch, repository.name)
                shutil.copytree(repository, copy, symlinks=True)
                copy.rename(target)


def main() -> None:
    try:
        seed(Path(os.environ.get("HF_HUB_CACHE") or Path(os.environ["HF_HOME"], "hub")))
    except OSError as error:  # most models need neither tokenizer
        print(f"latentd: the tokenizers were not put in the cache: {error}", file=sys.stderr)
    os.execvp("latentd", ["latentd", *sys.argv[1:]])


if __name__ == "__main__":
    main()
