#!/bin/sh
# Stands in for systemd on one host. The command of a unit is in /etc/units. As systemd does for
# Type=notify, a start or a reload waits for READY=1 if the unit has a socket for that.

start() {
    [ -e "/run/$1.pid" ] && return
    rm -f "/run/$1.ready"
    (
        env -i PATH="$PATH" HOME=/run CHECKPOINT_DISABLE=1 NOTIFY_SOCKET="/run/$1.notify" sh "/etc/units/$1" &
        echo $! > "/run/$1.pid"
        wait
        rm "/run/$1.pid"
    ) < /dev/null >> "/run/$1.log" 2>&1 &
    until [ -s "/run/$1.pid" ]; do sleep 0.05; done
    await_ready "$1"
}

await_ready() {
    while [ -S "/run/$1.notify" ] && [ ! -e "/run/$1.ready" ]; do
        [ -e "/run/$1.pid" ] || { echo "$1 has exited" >&2; exit 1; }
        sleep 0.05
    done
}

stop() {
    [ -e "/run/$1.pid" ] && kill "$(cat "/run/$1.pid")"
    while [ -e "/run/$1.pid" ]; do sleep 0.05; done
}

verb=$1
shift
[ "$1" = --now ] && shift
for unit in "$@"; do
    case $verb in
        enable | start) start "$unit" ;;
        stop) stop "$unit" ;;
        restart) stop "$unit"; start "$unit" ;;
        reload) await_ready "$unit"; kill -HUP "$(cat "/run/$unit.pid")" || exit 1 ;;
        *) echo "no such verb: $verb" >&2; exit 1 ;;
    esac
done
