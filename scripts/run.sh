#!/usr/bin/env bash
# Runs Python in this checkout's .venv, which is made on first use: ./scripts/run.sh SCRIPT [ARGS]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)

if [[ ${EXTRAS:-} && ! -f $venv/extras-$EXTRAS || $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
    # The first that has wheels of every dependency. ale-py has none for 3.15.
    candidates=(python3 python3.13 python3.12 python3.11 python3.14)
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    suits='import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'
    for python in "${candidates[@]}" ""; do
        if "$python" -c "$suits" 2>/dev/null; then break; fi
    done
    if [[ -z $python ]]; then
        echo "offline-rl needs Python 3.11 to 3.14. Name one with PYTHON=/path/to/python." >&2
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
