#!/usr/bin/env bash
# Generates a Python client from a node's /openapi.json, and uses it. The argument is the binary.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/smoke/lib.sh

binary=$(realpath "${1:-target/debug/throughline}")
work=$(mktemp -d)
node=
trap '[[ -z $node ]] || kill "$node"; rm -rf "$work"' EXIT

python3 -m venv "$work/venv"
PATH=$work/venv/bin:$PATH
pip install --quiet --disable-pip-version-check openapi-python-client==0.29.1
ruff check --no-cache tests/smoke

DATA_DIR=$work/data PORT=0 "$binary" >"$work/log" &
node=$!
wait_for "the address" grep -q '"address"' "$work/log"
url=http://$(grep -o '"address":"[^"]*' "$work/log" | cut -d'"' -f4)

call /openapi.json >"$work/openapi.json"
# The generator does not know that /metrics is text.
echo 'content_type_overrides: {application/openmetrics-text: text/plain}' >"$work/config.yaml"
openapi-python-client generate --path "$work/openapi.json" --meta none --fail-on-warning \
  --config "$work/config.yaml" --output-path "$work/throughline_client"
PYTHONPATH=$work THROUGHLINE_URL=$url python tests/smoke/generated_client.py
echo "The generated client works."
