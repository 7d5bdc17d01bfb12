# shellcheck shell=bash
# The host before freshtls comes: Vault, Consul and a Nomad server, which all demand client certificates.

start_servers() {
    cp -r /mnt/etc /
    mkdir /etc/tls /etc/nomad.d/tls
    certificate /etc/tls/ca.pem /etc/tls/ca-key.pem -subj /CN=Root -days 365
    leaf /etc/tls/server.pem /etc/tls/server-key.pem vault.internal
    leaf /etc/nomad.d/tls/cert.pem /etc/nomad.d/tls/key.pem server.global.nomad
    cp /etc/tls/ca.pem /etc/nomad.d/tls/
    systemctl enable --quiet --now vault consul nomad
    eventually vault_api sys/seal-status
    vault_api sys/init '{"secret_shares": 1, "secret_threshold": 1}' > /root/vault.json
    unseal
}

certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -out "$1" -keyout "$2" "${@:3}" 2>/dev/null
}

leaf() {
    certificate "$1" "$2" -subj "/CN=$3" -days 2 -CA /etc/tls/ca.pem -CAkey /etc/tls/ca-key.pem \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=DNS:$3,DNS:localhost,IP:127.0.0.1"
}

unseal() {
    eventually vault_api sys/seal-status
    vault_api sys/unseal "$(jq '{key: .keys[0]}' /root/vault.json)" > /dev/null
    token=$(jq -r .root_token /root/vault.json)
    eventually vault_api sys/mounts
}

# allow_renewal POLICY: lets Vault issue under the same root, to a login in /etc/freshtls.
allow_renewal() {
    vault_api sys/mounts/pki '{"type": "pki"}'
    vault_api pki/config/ca "$(cat /etc/tls/ca{,-key}.pem | jq -Rs '{pem_bundle: .}')"
    vault_api pki/roles/nomad '{"allow_any_name": true, "key_type": "ec", "ttl": "2h"}'
    vault_api sys/policies/acl/renew "$(jq -n --arg policy "$1" '{policy: $policy}')"
    vault_api sys/auth/approle '{"type": "approle"}'
    vault_api auth/approle/role/nomad '{"token_policies": "renew"}'
    vault_api auth/approle/role/nomad/role-id | jq -r .data.role_id > /etc/freshtls/role-id
    (umask 077 && vault_api auth/approle/role/nomad/secret-id '{}' | jq -r .data.secret_id > /etc/freshtls/secret-id)
} > /dev/null

# Vault's own command takes seconds to start under emulation.
vault_api() { direct "https://127.0.0.1:8200/v1/$1" --header "X-Vault-Token: ${token:-}" ${2:+--data "$2"}; }

consul_api() { direct "https://127.0.0.1:8501/v1/$1" "${@:2}"; }

direct() {
    curl --silent --show-error --fail-with-body --max-time 60 \
        --cacert /etc/tls/ca.pem --cert /etc/tls/server.pem --key /etc/tls/server-key.pem "$@"
}

nomad_is_registered() { consul_api agent/services | jq -e 'any(.Service == "nomad")'; }

# So that a registration that is seen later is a new one.
stop_and_deregister_nomad() {
    local id
    systemctl stop nomad
    for id in $(consul_api agent/services | jq -r 'keys[]'); do
        consul_api "agent/service/deregister/$id" --request PUT
    done
    expect "Consul's list of services" "$(consul_api agent/services)" '{}'
}

serial_on_disk() { openssl x509 -noout -serial -in /etc/nomad.d/tls/cert.pem; }

serial_of_nomad() { direct https://127.0.0.1:4646/v1/status/leader --write-out '\n%{certs}' | openssl x509 -noout -serial; }
