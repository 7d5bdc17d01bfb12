disable_mlock = true
api_addr      = "https://vault.internal:8200"

storage "file" {
  path = "/var/lib/vault"
}

listener "tcp" {
  address                            = "127.0.0.1:8200"
  tls_cert_file                      = "/etc/tls/server.pem"
  tls_key_file                       = "/etc/tls/server-key.pem"
  tls_client_ca_file                 = "/etc/tls/ca.pem"
  tls_require_and_verify_client_cert = true
}
