#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: ./scripts/test.sh -m slow trains at full size.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Three processes suit two cores, since many tests spend their time waiting.
EXTRAS=dev exec scripts/run.sh -m pytest --numprocesses 3 --dist loadgroup "$@"
