#!/bin/sh
# Vault's command line, with the typing that an operator does at its prompts.
set -e
case "$*" in
    "operator init") /run/real/vault operator init > /run/keys ;;
    "operator unseal")
        for key in $(sed -n 's/^Unseal Key [123]: //p' /run/keys); do
            /run/real/vault operator unseal "$key" > /dev/null
        done
        # With Raft it is a standby for a moment, which is over before a person has typed on.
        until /run/real/vault status | grep -q "HA Mode  *active"; do sleep 0.1; done ;;
    login) sed -n 's/^Initial Root Token: //p' /run/keys | /run/real/vault login -no-print - ;;
    *) exec /run/real/vault "$@" ;;
esac
