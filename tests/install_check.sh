#!/usr/bin/env bash
# Installs ccld as users do, from a wheel and from a git URL, and runs `ccld deploy` and the demo outside the checkout.
# Both are made from the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
# By way of the source distribution, which must therefore be complete too.
"$checkout/.venv/bin/python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source

for requirement in "$(echo "$scratch"/dist/*.whl)" "git+file://$checkout"; do
  echo "== $requirement"
  "${PYTHON:-python3}" -m venv --clear environment
  environment/bin/pip install --quiet "$requirement"
  environment/bin/python -c 'import importlib.util, ccld_analyzer.service.server; assert not importlib.util.find_spec("torch")'
  test -s environment/lib/python*/site-packages/ccld_analyzer/web/page/heat/element.js
  rm -rf deployed && environment/bin/ccld deploy deployed >/dev/null
  git -C "$checkout" ls-tree -r --name-only HEAD:deploy | while read -r file; do test -s "deployed/$file"; done
  grep -q -F "$scratch/environment/bin/ccld" deployed/systemd/ccld-agent.service
  environment/bin/pip install --quiet torch==2.13.0
  environment/bin/ccld demo
done
