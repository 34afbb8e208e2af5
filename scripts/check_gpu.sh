#!/usr/bin/env bash
# Runs the `gpu` tests and the GPU benchmark, in the Python that is at hand. It installs nothing.
# It needs a CUDA build of torch, pytest and our small dependencies, but neither Ray nor a network.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

"$python" - <<'END' || exit 2
import sys
import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA device.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version.split()[0]}")
END

# The two limits add up to under ten minutes. A failed test must not cost the figures.
status=0
timeout 300 "$python" -m pytest -q -p no:cacheprovider -m gpu tests/training/test_gpu.py || status=1
timeout 270 "$python" scripts/benchmark.py --mode gpu || status=1
exit $status
