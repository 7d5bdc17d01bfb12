# Runs the proxy on every client, from a binary and a routes file that are on the host.
#
# Prefer the systemd unit for Nomad's own Consul and Vault traffic: an agent wants both before it
# runs any job, and servers run none. This job has no service, template or vault block, so that it
# never waits for the sockets that it serves.

variable "binary" {
  type    = string
  default = "/usr/bin/freshtls"
}

variable "routes" {
  type    = string
  default = "/etc/freshtls/routes.toml"
}

job "freshtls-proxy" {
  type        = "system"
  datacenters = ["*"]
  priority    = 90

  # Nomad before 1.6 has no node pools, so delete this line there.
  node_pool = "all"

  group "proxy" {
    restart {
      attempts = 10
      interval = "1m"
      delay    = "2s"
      mode     = "delay"
    }

    task "proxy" {
      # It reads the host's certificates and makes sockets there.
      driver = "raw_exec"

      config {
        command = var.binary
        args    = ["proxy", "--config", var.routes, "--drain-timeout", "20s", "--log-format", "json"]
      }

      kill_signal  = "SIGTERM"
      kill_timeout = "25s"

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
