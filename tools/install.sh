#!/usr/bin/env bash
# Installs this checkout into .venv. `tools/install.sh dev` adds the test tools,
# and `tools/install.sh volumes` the readers of DICOM and NIfTI.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/pip ]; then
  # Every dependency has a build for the version in .python-version. Later ones work too.
  python=${PYTHON:-$(command -v "python$(cat .python-version)" || echo python3)}
  "$python" -m venv .venv
fi
.venv/bin/pip install --editable ".${1:+[$1]}"

# The hosts pull in opencv-python, which needs libGL. Servers lack it.
if ! .venv/bin/python -c 'import cv2' 2>/dev/null; then
  .venv/bin/pip uninstall --yes opencv-python
  .venv/bin/pip install --force-reinstall --no-deps opencv-python-headless
fi
