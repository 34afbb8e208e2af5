#!/usr/bin/env bash
# Checks that what each release stored still opens, and that what it offered still works.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
check=../shared/released/check.py

if [[ -f $check ]]; then
    exec scripts/run.sh "$check"
elif [[ ${CI:-} == true ]]; then
    echo "Failed: $check is absent." >&2
    exit 1
else
    echo "Skipped the check against earlier releases: $check is absent."
fi
