#!/usr/bin/env bash
# Installs the last commit from git and from the packaged crate, and runs the main job with each,
# from a folder that has nothing of the checkout. Arguments go to `cargo install`, as --debug may.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/smoke/lib.sh

checkout=$PWD
work=$(mktemp -d)
node=
trap '[[ -z $node ]] || kill "$node"; rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target/install}

start() {
  PORT=0 "$1" >log &
  node=$!
  wait_for "the address" grep -q '"address"' log
  url=http://$(grep -o '"address":"[^"]*' log | cut -d'"' -f4)
}

stop() {
  kill "$node"
  wait "$node" || fail "SIGTERM did not end in exit 0"
  node=
}

cargo package --locked --no-verify
tar --extract --file "$CARGO_TARGET_DIR"/package/throughline-*.crate --directory "$work"
cargo install --locked --root "$work/from-git" --git "file://$checkout" "$@"
cargo install --locked --root "$work/from-crate" --path "$work"/throughline-* "$@"
rm -r "$work"/throughline-*

for root in "$work"/from-*; do
  cd "$root"
  start bin/throughline
  post_and_subscribe
  stop
  start bin/throughline
  find_the_event
  stop
done
echo "Both installs passed."
