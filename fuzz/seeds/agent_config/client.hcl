region = "eu" # a comment
ports { http = 4646 }
client {
  servers = ["10.0.0.1:4647", "[::1]"]
  server_join { retry_join = ["provider=aws", "nomad.internal"] }
}
tls {
  rpc = true
  ca_file = "/tls/ca.pem"
  cert_file = "/tls/cert.pem"
  key_file = "/tls/key.pem"
}
/* Another comment. */
consul {
  address = "127.0.0.1:8501"
  ssl = true
  token = <<-END
    ${name}
  END
}
vault "default" { enabled = "1", namespace = "a\u00e9\n" }
