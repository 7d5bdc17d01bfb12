# shellcheck shell=bash
# Assertions, and the manual as the package installed it.

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# expect WHAT ACTUAL WANTED
expect() { [[ $2 == "$3" ]] || fail "$1 is \"$2\", and should be \"$3\""; }

# eventually COMMAND...
eventually() {
    local deadline=$((SECONDS + 150))
    until "$@" > /run/last-try 2>&1; do
        ((SECONDS < deadline)) || fail "\`$*\` never succeeded: $(cat /run/last-try)"
        sleep 0.5
    done
}

property() { systemctl show --value --property "$2" "$1"; }

# block PAGE LANGUAGE TEXT: prints the page's first block in that language that has the text.
block() {
    awk -v language="$2" -v wanted="$3" '
        $1 == "```" && inside && index(text, wanted) { printf "%s", text; found = 1; exit }
        $1 ~ /^```/ { inside = ($1 == "```" language); text = ""; next }
        { text = text $0 "\n" }
        END { exit !found }
    ' "/usr/share/doc/freshtls/docs/$1.md" || fail "docs/$1.md has no $2 block with \"$3\""
}

# follow PAGE TEXT: runs the page's commands that have the text.
follow() {
    local commands
    commands=$(block "$1" sh "$2")
    bash -evo pipefail -c "$commands"
    echo
}
