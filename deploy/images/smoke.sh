#!/usr/bin/env bash
# Draws a picture in an image that has a read-only root, no privileges and no network.
# Usage: [ENGINE=podman] smoke.sh IMAGE OUT.png [FLAGS OF `latentd serve`]
set -euo pipefail
engine=${ENGINE:-docker} image=${1:?name an image} picture=${2:?name a PNG file to write}
shift 2

container=$("$engine" run --detach --read-only --tmpfs /tmp --network none --cap-drop all \
    "$image" serve "$@")
trap '"$engine" logs "$container"; "$engine" rm --force --volumes "$container" >/dev/null' EXIT

"$engine" exec --interactive "$container" python - >"$picture" <<'PYTHON'
import io, os, sys, time
from urllib.request import Request, urlopen
from PIL import Image

assert os.getuid() != 0, "the image runs as root"
server = "http://127.0.0.2:7860"  # refused by a server that listens on 127.0.0.1 alone
for _ in range(900):
    try:
        urlopen(f"{server}/readyz", timeout=10)
        break
    except OSError:
        time.sleep(1)
body = b'{"prompt": "a red circle on white", "seed": 1}'
png = urlopen(Request(f"{server}/txt2img", body, {"Accept": "image/png"}), timeout=1800).read()
sys.stdout.buffer.write(png)
colours = Image.open(io.BytesIO(png)).convert("RGB").getcolors(1 << 24)
red = sum(count for count, (r, g, b) in colours if r > 150 and max(g, b) < 100)
share = red / sum(count for count, _ in colours)
assert 0.05 < share < 0.8, f"{share:.0%} of the picture is red"
PYTHON

"$engine" exec "$container" python /opt/latentd/image/health.py
"$engine" stop "$container" >/dev/null
status=$("$engine" inspect --format '{{.State.ExitCode}}' "$container")
if ((status)); then
    echo "the server ended with status $status" >&2
    exit 1
fi
