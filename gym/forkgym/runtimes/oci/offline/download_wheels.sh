# Usage: TOOL PIP_ARGUMENTS... Puts wheels that fit $FORKGYM_PYTHON into /.forkgym-out/wheels.
set -eu
tool=$1 wheels=/.forkgym-out/wheels
shift
uv venv --quiet --no-project --python "$FORKGYM_PYTHON" /.forkgym-venv
uv pip install --quiet --python /.forkgym-venv pip
pip="/.forkgym-venv/bin/python -m pip --quiet --disable-pip-version-check --no-cache-dir"
$pip wheel --wheel-dir $wheels "$@"

# `uv add` resolves for every platform, so it also reads the wheels that others would install.
if [ "$tool" = "uv add" ]; then
    printf '%s\n' "$@" | grep -v '^[-/]' >/.forkgym-venv/wanted || exit 0
    uv pip compile --quiet --universal --no-header --no-annotate --python /.forkgym-venv /.forkgym-venv/wanted >/.forkgym-venv/all
    for other in $(grep ';' /.forkgym-venv/all | cut -d ';' -f 1); do
        $pip download --no-deps --only-binary :all: --ignore-requires-python --dest $wheels "$other" || true
    done
fi
