#!/usr/bin/env bash
# Installs the Debian packages that the tests use, and any that are given as arguments.
set -euo pipefail

packages=(
  build-essential cmake
  gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
  g++-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
  "$@"
)
if ! command -v apt-get >/dev/null; then
  echo "There is no apt here. The tests use what Debian calls: ${packages[*]}" >&2
elif ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  [ "$EUID" = 0 ] || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${packages[@]}"
fi
