#!/usr/bin/env bash
# Installs what make dist built, and a clone of the last commit, into scratch directories, and runs it there.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=test/install/assert.sh
source test/install/assert.sh

checkout=$PWD arch=$(go env GOARCH)
PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Lists the files below a prefix, but for those that only one way of installing has.
files_in() { find "$1" -type f ! -name installed-files -printf '%P\n' | sort; }

runs_its_demo() {
	shows 'and 20k/s in total +[0-9]' "$checkout/scripts/as-root.sh" env PATH= "$1" demo
}

scratch_dpkg() { fakeroot dpkg --root="$work/deb" --log=/dev/null --force-script-chrootless "$@"; }

step "the checksums, and a static program for each architecture"
(cd "$checkout/dist" && must sha256sum -c SHA256SUMS)
for tarball in "$checkout"/dist/*.tar.gz; do
	built_for=${tarball##*_} && built_for=${built_for%.tar.gz}
	mkdir "tar-$built_for"
	must tar -C "tar-$built_for" --strip-components=1 -xf "$tarball"
	shows "GOARCH=$built_for" go version -m "tar-$built_for/bin/weir"
	shows CGO_ENABLED=0 echo "$output"
	must dpkg-deb -x "$checkout"/dist/*_"$built_for.deb" "unpacked-$built_for"
	must cmp "unpacked-$built_for/usr/bin/weir" "tar-$built_for/bin/weir"
done
shows '^ExecStart=/usr/local/bin/weir ' cat "tar-$arch/lib/systemd/system/weir.service"

step "the deb"
mkdir -p deb/var/lib/dpkg
must scratch_dpkg -i "$checkout"/dist/*_"$arch.deb"
weir=$work/deb/usr/bin/weir
must diff <(files_in deb/usr) <(files_in "tar-$arch")
shows "^weir [0-9]" "$weir" --version
for example in deb/usr/share/doc/weir/examples/*.yaml; do
	must "$weir" check -f "$example"
done
shows '^attach' "$weir" __complete ''
mapfile -t commands < <(sed -n 's/\t.*//p' <<<"$output" | grep -vxE 'help|completion')
for command in "${commands[@]}"; do
	shows "weir $command" man -M deb/usr/share/man "weir-$command"
done
shows __start_weir bash -c 'source deb/usr/share/bash-completion/completions/weir && complete -p weir'
must test -s deb/usr/share/zsh/vendor-completions/_weir -a -s deb/etc/fail2ban/action.d/weir.conf
runs_its_demo "$weir"
must scratch_dpkg -P weir
lacks . find deb -path '*weir*'

step "the rpms hold the same files, and claim none of the system's directories"
for package in "$checkout"/dist/*.rpm; do
	shows '^/etc/weir/interfaces$' rpm --dbpath "$work/rpm" -qpc "$package"
	lacks '^/usr(/bin|/lib|/share|/share/man/man1|/lib/systemd/system)?$' rpm --dbpath "$work/rpm" -qpl "$package"
	lacks . comm -23 <(files_in "tar-$arch") <(sed -n 's,^/usr/,,p' <<<"$output" | sort)
done

step "make install from a clone, with no compiler but Go's"
must git clone "file://$checkout" clone
mkdir path
for program in go make git bash env cat dirname find gzip install mkdir mktemp realpath rm rmdir sed sort tar; do
	ln -s "$(command -v "$program")" path
done
clone_make() { env -i HOME="$HOME" PATH="$work/path" "${go_settings[@]}" make -C clone DESTDIR="$work/a root" PREFIX=/opt/w "$@"; }
mapfile -t go_settings < <(env | grep -E '^(GO|XDG_|SSL_|[A-Za-z]+_(PROXY|proxy)=)')
must clone_make install
must clone_make install
shows '^ExecStart=/opt/w/bin/weir ' cat "a root/opt/w/lib/systemd/system/weir.service"
mv clone elsewhere
runs_its_demo "$work/a root/opt/w/bin/weir"
mv elsewhere clone
touch "a root/opt/w/bin/other"
must clone_make uninstall
must diff <(echo opt/w/bin/other) <(find "a root" -type f -printf '%P\n')

step "the Vagrantfile"
mkdir vagrant
cp "$checkout/Vagrantfile" vagrant
VAGRANT_CWD=vagrant VAGRANT_HOME=$work/vagrant/home VAGRANT_CHECKPOINT_DISABLE=1 must vagrant validate --ignore-provider
echo "the packages passed in $SECONDS s"
