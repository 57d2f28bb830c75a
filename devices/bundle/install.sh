#!/bin/sh
# Install bt-edge from this folder, with no network:  sh install.sh [PREFIX]
set -eu
prefix=$(realpath -m "${1:-/opt/bt-edge}")
cd "$(dirname "$0")"
sha256sum --check --quiet SHA256SUMS

read -r version machine jetson <target
python=${PYTHON:-$(command -v "python$version" || echo python3)}
found=$("$python" -c 'import platform, sys; print("%d.%d" % sys.version_info[:2], platform.machine())')
if [ "$found" != "$version $machine" ]; then
  echo "this bundle is for Python $version on $machine, but $python is $found; set PYTHON, or build another" >&2
  exit 2
fi

# pip runs from its own wheel, as many devices have no ensurepip. A Jetson's TensorRT is among the system's packages.
"$python" -m venv --without-pip ${jetson:+--system-site-packages} "$prefix"
"$prefix/bin/python" "$(echo wheels/pip-*.whl)/pip" --isolated install --quiet --no-index --no-deps --force-reinstall wheels/*.whl
cp -R model.onnx bt-serve.service gpu.conf profiles "$prefix/"
"$prefix/bin/bt" selftest "$prefix/model.onnx" ${jetson:+--backend tensorrt}
echo "installed; next: $prefix/bin/bt predict SCANS --model $prefix/model.onnx${jetson:+ --backend tensorrt}"
