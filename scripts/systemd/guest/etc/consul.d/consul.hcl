server               = true
bootstrap_expect     = 1
data_dir             = "/var/lib/consul"
bind_addr            = "127.0.0.1"
disable_update_check = true
cert_file            = "/etc/tls/server.pem"
key_file             = "/etc/tls/server-key.pem"
ca_file              = "/etc/tls/ca.pem"
verify_incoming      = true
verify_outgoing      = true

performance {
  raft_multiplier = 1
}

ports {
  https    = 8501
  http     = -1
  dns      = -1
  serf_wan = -1
}
