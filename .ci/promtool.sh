#!/usr/bin/env bash
# Prometheus's checker, from Debian. The package is only unpacked, so that no server is started.
#   promtool.sh install
#   promtool.sh found      prints its path
set -euo pipefail

home=/var/tmp/moorage-promtool
found() { PATH=$PATH:$home/usr/bin command -v promtool; }

case ${1:-} in
found) found ;;
install)
  found && exit
  mkdir -p $home && cd $home
  apt-get -qq update
  apt-get -qq download promtool 2>/dev/null || apt-get -qq download prometheus
  dpkg -x ./*.deb .
  ;;
*) echo "usage: $0 install | found" >&2 && exit 2 ;;
esac
