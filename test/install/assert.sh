# shellcheck shell=bash
# Assertions for the installation tests. Each ends the test if it does not hold.

step() { echo "-- $1 (at $SECONDS s)"; }

fail() {
	echo "FAIL: $*" >&2
	exit 1
}

# must COMMAND...: the command succeeds. What it printed is in $output.
must() { output=$("$@" 2>&1) || fail "$* failed: $output"; }

must_fail() { ! output=$("$@" 2>&1) || fail "$* succeeded: $output"; }

# shows PATTERN COMMAND...: the command succeeds, and a line of its output matches.
shows() {
	must "${@:2}"
	grep -qE -- "$1" <<<"$output" || fail "${*:2} shows no '$1': $output"
}

lacks() {
	must "${@:2}"
	! grep -qE -- "$1" <<<"$output" || fail "${*:2} shows '$1': $output"
}

# soon ASSERTION...: the assertion holds within a minute.
soon() {
	local end=$((SECONDS + 60))
	while ((SECONDS < end)); do
		("$@") 2>/dev/null && return
		sleep 0.5
	done
	"$@"
}
