#!/usr/bin/env bash
# Check what `make dist` built, as a user would install it.
#
#   scripts/check_dist.sh [SOURCE AND OPTIONS OF `pyro-bnn compare`]
#
# The wheel goes into a new environment outside the checkout, with only its declared dependencies,
# and runs the command there. The last commit is then installed from a git URL, and must give the
# same files.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
[[ $# -gt 0 ]] || set -- tanh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
install() { env/bin/python -m pip install --quiet --no-compile "$@"; }

install --no-deps --target wheel "$root"/dist/*.whl
install --no-deps --target git "git+file://$root@$(git -C "$root" rev-parse HEAD)"
# These two record where the package came from.
diff --recursive --exclude direct_url.json --exclude RECORD wheel git || {
    echo "The wheel differs from the last commit. Is everything committed?" >&2
    exit 1
}
for file in $(git -C "$root" ls-files pyro_bnn); do
    cmp "$root/$file" "wheel/$file"
done

install --constraint "$root/constraints.txt" "$root"/dist/*.whl
env/bin/python -m pip check
XDG_CACHE_HOME=$work/cache env/bin/pyro-bnn compare "$@" --out out
test -s out/report.html
echo "The wheel runs, and the git URL installs the same files."
