#!/usr/bin/env bash
# Runs Python in this checkout's .venv, which is made on first use: ./scripts/run.sh SCRIPT [ARGS]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)

if [[ ${EXTRAS:-} && ! -f $venv/extras-$EXTRAS || $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "offline-rl needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
        exit 2
    fi
    echo "Installing into $venv ..." >&2
    [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
    rm -f "$venv"/extras-*
    "$venv/bin/pip" install --quiet --constraint "$root/constraints.txt" --editable "$root${EXTRAS:+[$EXTRAS]}" >&2
    echo "$wanted" >"$venv/installed"
    touch "$venv/extras-${EXTRAS:-none}"
fi
PATH=$venv/bin:$PATH exec "$venv/bin/python" "$@"
