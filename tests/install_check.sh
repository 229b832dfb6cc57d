#!/usr/bin/env bash
# Installs ccld as users do, from a wheel and from a git URL, and runs `ccld deploy` and the demo outside the checkout.
# Then installs the trainer alone. All are made from the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
# By way of the source distribution, which must therefore be complete too.
"$checkout/.venv/bin/python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
mv source/trainer trainer && rm -rf source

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
  environment/bin/python -c 'import ccld_dcp'
done

echo "== the trainer alone"
# This environment has torch already, which saves installing it again.
environment/bin/pip uninstall --quiet --yes ccld
environment/bin/pip freeze >before
CC=false environment/bin/pip install --quiet ./trainer
environment/bin/pip freeze --exclude ccld-dcp | diff before -
environment/bin/python - "$checkout/LICENSE" dist/*.whl <<'PYTHON'
import importlib.metadata, importlib.util, pathlib, re, sys, zipfile
import ccld_dcp

assert not importlib.util.find_spec("ccld_probe")
alone, whole = importlib.metadata.distribution("ccld-dcp"), zipfile.Path(sys.argv[2])
assert sorted(re.match(r"\w+", line)[0] for line in alone.requires) == ["numpy", "torch"], alone.requires
assert alone.read_text("licenses/LICENSE") == pathlib.Path(sys.argv[1]).read_text()
assert (whole / f"ccld-{alone.version}.dist-info").exists(), "the two versions differ"
own = {str(file) for file in alone.files if file.parts[0] == "ccld_dcp" and file.suffix != ".pyc"}
assert not (odd := own ^ {name for name in whole.root.namelist() if re.match("ccld_dcp/.*[^/]$", name)}), odd
PYTHON

echo "== the trainer's use of Python 3.10's standard library"
# Without torch's and numpy's types mypy takes a second, and gives false errors. They are the same for both versions.
for version in 3.10 3.11; do
  "$checkout/.venv/bin/mypy" --python-version $version --no-site-packages trainer/ccld_dcp >"errors-$version" || :
done
grep -q 'source files' errors-3.10 || { cat errors-3.10; exit 1; }
diff <(sort errors-3.11) <(sort errors-3.10)
