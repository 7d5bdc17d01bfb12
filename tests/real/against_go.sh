# Helpers for the cases of against_go.rs. Each case begins with `usual`.
# The server has s.pem and s.key, and trusts trust.pem. The client has cert.pem, cert.key and ca.pem.
set -euo pipefail
CA='basicConstraints=critical,CA:TRUE'
SAN='subjectAltName=DNS:vault.test'

key() { # NAME KIND
    case $2 in
        rsa*) openssl genpkey -algorithm RSA -pkeyopt "rsa_keygen_bits:${2#rsa}" -out "$1.key" ;;
        dsa) openssl dsaparam -genkey -noout -out "$1.key" 1024 ;;
        ed25519) openssl genpkey -algorithm ED25519 -out "$1.key" ;;
        *) openssl genpkey -algorithm EC -pkeyopt "ec_paramgen_curve:$2" -out "$1.key" ;;
    esac
}
sign() { # NAME EXTENSIONS OPTION..., and SUBJECT if that is not to be the name
    [[ -f $1.key ]] || key "$1" P-256
    openssl req -new -key "$1.key" -subj "${SUBJECT:-/CN=$1}" | openssl x509 -req -days 100 -extfile <(printf '%b\n' "$2") "${@:3}" -out "$1.pem"
}
root() { sign "$1" "${2:-$CA}" -key "$1.key" -days 900; }
issue() { sign "$1" "$3" -CA "$2.pem" -CAkey "$2.key" "${@:4}"; } # NAME ISSUER EXTENSIONS OPTION...
# A leaf ends well before an intermediate that was made a second earlier.
server() { issue s "${1:-ca}" "${2:-$SAN}" -days 50 "${@:3}"; }
client() { issue cert "${1:-ca}" "${2:-subjectAltName=DNS:client}" -days 50 "${@:3}"; }
# A second root, which both ends trust.
other() { key other "${1:-P-256}"; root other "${2:-}"; tee -a ca.pem < other.pem >> trust.pem; }
# The same with an intermediate of the first root.
server_below() { issue middle ca "$1" -days 500; server middle; cat middle.pem >> s.pem; }
client_below() { issue middle ca "$1" -days 500; client middle; cat middle.pem >> cert.pem; }
usual() { root ca; cp ca.pem trust.pem; server; client; }
