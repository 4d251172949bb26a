#!/usr/bin/env bash
# Builds the image, and runs the main job in it across a stop and a start on the same volume.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/smoke/lib.sh

name=throughline-smoke-$$
trap 'docker rm --force "$name" >/dev/null 2>&1; docker volume rm --force "$name" >/dev/null' EXIT

start() {
  docker run --detach --name "$name" --env API_KEY --volume "$name:/data" --health-interval 1s \
    --publish 127.0.0.1::3000 throughline >/dev/null
  url=http://$(docker port "$name" 3000)
}

is_healthy() { [[ $(docker inspect --format '{{.State.Health.Status}}' "$name") == healthy ]]; }

docker build --tag throughline .

status=0
docker run --rm throughline 2>/dev/null || status=$?
((status == 78)) || fail "without a key it exits $status, not 78"

start
post_and_subscribe
wait_for "the health check" is_healthy
[[ $(docker exec "$name" id -u) != 0 ]] || fail "it runs as root"
docker exec "$name" throughline export | grep '"sensorId":"t-7"' >/dev/null || fail "the backup lacks the event"
docker stop "$name" >/dev/null
[[ $(docker wait "$name") == 0 ]] || fail "docker stop did not end in exit 0"
docker rm "$name" >/dev/null

start
find_the_event
echo "The container passed."
