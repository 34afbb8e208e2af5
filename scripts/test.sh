#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: ./scripts/test.sh -m slow trains at full size.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
EXTRAS=dev exec scripts/run.sh -m pytest --numprocesses 2 --dist loadgroup "$@"
