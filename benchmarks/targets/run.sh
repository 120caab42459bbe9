#!/usr/bin/env bash
# Print the tables of programs compiled for 8 H100s and 8 TPU v5e. Needs Linux, and neither device.
# Arguments replace those of Python: `run.sh -m pytest tests/targets` runs the checks.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- -m targets

# The device libraries get an environment of their own, or every JAX program would load them.
if [ ! -x .venv-targets/bin/pytest ]; then
    python3 -m venv .venv-targets
    .venv-targets/bin/pip install --quiet --no-compile -e . -r benchmarks/targets/requirements.txt
    # Not every package index serves libtpu, and the H100 doesn't need it.
    .venv-targets/bin/pip install --quiet --no-compile -c benchmarks/targets/requirements.txt "jax[tpu]" ||
        echo "libtpu could not be installed, so NOTHING IS COMPILED FOR A TPU." >&2
fi

export PYTHONPATH=benchmarks JAX_PLATFORMS=cpu TF_CPP_MIN_LOG_LEVEL=2 FUNCLIP_TEST_TARGETS=1
export TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-8 TPU_WORKER_HOSTNAMES=localhost
export TPU_LOG_DIR=disabled
# With a network, libtpu would ask it for a cloud machine's metadata.
exec unshare --map-root-user --net .venv-targets/bin/python "$@"
