#!/usr/bin/env bash
# A container engine for the tests, from Debian, and a static shell to make an image of.
#   podman.sh install    as root
#   podman.sh found
set -euo pipefail

found() { [ "$(id -u)" = 0 ] && hash podman runc busybox 2>/dev/null; }

case ${1:-} in
found) found ;;
install)
  found && exit
  apt-get -qq update
  apt-get -qq install -y --no-install-recommends podman runc conmon containernetworking-plugins iptables busybox-static
  ;;
*) echo "usage: $0 install | found" >&2 && exit 2 ;;
esac
