# scripts/dist.sh sets the variables, and stages the files.
name: weir
version: ${VERSION}
version_schema: none
release: "1"
arch: ${GOARCH}
section: net
priority: optional
maintainer: The weir authors
license: MIT
homepage: https://github.com/weir-xdp/weir
description: |
  per-source packet rate limiter
  weir limits the rate of packets from each source with XDP, at the network
  card. It needs Linux 6.1 or later. Installing it starts no limiting.
contents:
  - {src: "${STAGE}", dst: /usr, type: tree, expand: true}
  - {src: packaging/interfaces, dst: /etc/weir/interfaces, type: config|noreplace, file_info: {mode: 0644}}
  - {src: packaging/fail2ban/weir.conf, dst: /etc/fail2ban/action.d/weir.conf, type: config|noreplace, file_info: {mode: 0644}}
  # Debian's zsh looks only here.
  - {src: ../site-functions/_weir, dst: /usr/share/zsh/vendor-completions/_weir, type: symlink, packager: deb, file_info: {mode: 0777}}
  # rpm removes only the directories that a package names.
  - {dst: /etc/weir, type: dir}
scripts:
  postinstall: packaging/scripts/postinstall.sh
  preremove: packaging/scripts/preremove.sh
  postremove: packaging/scripts/postremove.sh
