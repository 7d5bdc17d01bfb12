#!/bin/sh
# What the .deb and the .rpm do on a host that runs systemd. A unit's failure does not fail them.

# A running unit would otherwise keep the old binary. One that is stopped stays stopped.
after_install() {
    systemctl daemon-reload || true
    # One at a time: in a single transaction the proxy would stay down until renew was ready.
    systemctl try-restart freshtls-proxy.service || true
    systemctl try-restart freshtls-renew.service || true
}

before_removal() {
    systemctl disable --now freshtls-proxy.socket freshtls-proxy.service freshtls-renew.service || true
}

after_removal() {
    systemctl daemon-reload || true
}

