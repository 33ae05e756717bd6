# Sourced by the other scripts. `use_environment EXTRAS` makes .venv if need be, installs the
# project there with those extras, and puts it on the PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv=$root/.venv extras=$1 pins=()
  local stamp=$venv/installed-$extras
  if [ ! -x "$venv/bin/pip" ]; then
    local python=${PYTHON:-$(command -v python3.11 || echo python3)}
    "$python" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed; set PYTHON")'
    "$python" -m venv "$venv"
  fi
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing tvm-attn${extras:+[$extras]} into .venv" >&2
    [ -z "$extras" ] || pins=("torch==2.13.0") # the release that the figures were measured with
    "$venv/bin/pip" install --quiet --editable "$root${extras:+[$extras]}" "${pins[@]}" >&2
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
