# shellcheck shell=bash
# The main job, for the smoke tests. They set `url`.

export API_KEY=a-key-for-the-smoke-test
event='{"source":"smoke","type":"sensor","payload":{"sensorId":"t-7","metric":"temperature","value":91.5,"unit":"celsius"}}'

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

call() { # path, then curl's options
  curl --silent --show-error --fail --noproxy '*' --header "Authorization: Bearer $API_KEY" "${@:2}" "${url:?}$1"
}

wait_for() { # what, then a command
  for _ in $(seq 240); do
    "${@:2}" >/dev/null 2>&1 && return
    sleep 0.25
  done
  fail "gave up waiting for $1"
}

# Posts an event, and finds it, classified, on a feed that was opened before.
post_and_subscribe() {
  local feed
  wait_for "the node" call /readyz
  feed=$(mktemp)
  call /sse --no-buffer --max-time 3 >"$feed" 2>/dev/null &
  wait_for "the feed" grep -q hello "$feed"
  call /events --data "$event" >/dev/null
  wait_for "the event on the feed" grep -q '"classification":"critical"' "$feed"
  wait $! || true
  rm "$feed"
  call / | grep -i '<title>Throughline' >/dev/null || fail "the dashboard is not served"
}

find_the_event() {
  wait_for "the node" call /readyz
  call '/events?subject=t-7' | grep '"seq":1,' >/dev/null || fail "the event is gone"
}
