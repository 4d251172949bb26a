#!/usr/bin/env bash
# Sends a node requests that are generated from its /openapi.json. No answer may be a server error, or
# lie outside the document. The argument is the binary.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/smoke/lib.sh

binary=$(realpath "${1:-target/debug/throughline}")
work=$(mktemp -d)
node=
trap '[[ -z $node ]] || kill "$node"; rm -rf "$work"' EXIT
cd "$work"

python3 -m venv venv
venv/bin/pip install --quiet --disable-pip-version-check schemathesis==4.32.5

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
url=http://127.0.0.1:$port
# The node is its own proxy, so that a generated webhook reaches nobody else.
THROUGHLINE__WEBHOOKS__PROXY=$url DATA_DIR=data PORT=$port "$binary" >log &
node=$!
post_and_subscribe

run() { # further options. The feeds never end, and are left out.
  NO_PROXY='*' venv/bin/schemathesis run "$url/openapi.json" --header "Authorization: Bearer $API_KEY" \
    --exclude-path /sse --exclude-path /ws --seed 1 --max-examples "${EXAMPLES:-50}" --warnings off "$@" --checks \
    not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance
}
run

# Generated names are seldom those of something that exists, so the second run is given some.
call /subscribers/known --request PUT --data '{"handler": "pull", "filter": {}, "after": 0}' >/dev/null
call /alerts/known --request PUT --data '{"above": 0, "window": "1m", "by": "type"}' >/dev/null
printf '[parameters]\n"path.kind" = "order"\n"path.name" = "known"\n"query.wait" = "0s"\n' >schemathesis.toml
run --include-path-regex '^/(records|subscribers|alerts)' --exclude-name-regex '^DELETE /(subscribers|alerts)'
