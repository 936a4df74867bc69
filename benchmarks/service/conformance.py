"""Schemathesis against a real server's OpenAPI document. Needs `pip install schemathesis`."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.service.server import BIN, serving

# No schema can say which bytes are an image, so what it calls valid may still get a 400.
CHECKS = ("--checks", "all", "--exclude-checks", "positive_data_acceptance")


def main() -> None:
    with tempfile.TemporaryDirectory() as home, serving(Path(home), api_key="key") as server:
        options = [*CHECKS, "--header", "Authorization: Bearer key", "-n", "100", "--seed", "0"]
        command = [str(BIN / "schemathesis"), "run", f"{server.url}/docs.json", *options]
        raise SystemExit(subprocess.run(command, cwd=home).returncode)


if __name__ == "__main__":
    main()
