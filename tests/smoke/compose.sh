#!/usr/bin/env bash
# Runs the main job under compose, and finds the event again after all three containers are made anew.
# Arguments go to `docker compose up` in place of --build, as --no-build may.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/smoke/lib.sh

export COMPOSE_PROJECT_NAME=throughline-smoke-$$ PORT=127.0.0.1:0
trap 'docker compose down --volumes >/dev/null 2>&1' EXIT

start() {
  docker compose up --wait "$@"
  url=http://$(docker compose port throughline 3000)
}

start "${@:---build}"
post_and_subscribe
docker compose down
start --no-build
find_the_event
echo "Compose passed."
