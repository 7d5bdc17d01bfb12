consul {
  address          = "127.0.0.1:8501"
  ssl              = true
  ca_file          = "/etc/nomad.d/tls/ca.pem"
  cert_file        = "/etc/nomad.d/tls/cert.pem"
  key_file         = "/etc/nomad.d/tls/key.pem"
  server_auto_join = false

  # The route takes this over. Under emulation, a first call can outlast the usual 5 s.
  timeout = "30s"
}

vault {
  enabled   = true
  address   = "https://vault.internal:8200"
  ca_file   = "/etc/nomad.d/tls/ca.pem"
  cert_file = "/etc/nomad.d/tls/cert.pem"
  key_file  = "/etc/nomad.d/tls/key.pem"
}
