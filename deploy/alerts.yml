# Prometheus alert rules. Test them with: promtool test rules deploy/alerts.test.yml
#
# Expiry is judged as a share of the lifetime, so one rule suits an hour and a year.
# Each alert has a `summary`, the `action` to take, and its section of the `manual`, which the
# packages put into /usr/share/doc/freshtls.
groups:
  - name: freshtls
    rules:
      # consul-template renews with 5-14% left, so only less than that is late. For a one-hour
      # certificate 4% is 144 s, which leaves no time for a `for`.
      - alert: FreshtlsRenewalOverdue
        expr: |
          freshtls_cert_not_after_timestamp_seconds{role="leaf"} - time()
            < 0.04 * (freshtls_cert_not_after_timestamp_seconds - freshtls_cert_not_before_timestamp_seconds)
        labels:
          severity: critical
        annotations:
          summary: "The certificate of {{ $labels.identity }} was not renewed."
          action: "Find out why its writer has stopped, and have it renew now."
          manual: docs/reloading.md#when-no-new-files-come

      - alert: FreshtlsReloadFailing
        expr: freshtls_last_reload_successful == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.identity }} cannot load its new files."
          action: "Repair the file that the log names."
          manual: docs/reloading.md#when-the-new-files-are-bad

      # No `for`: with a fall-back the clock is running, and without one calls are failing.
      - alert: FreshtlsCertificateRefused
        expr: freshtls_cert_refused > 0
        labels:
          severity: critical
        annotations:
          summary: "Servers refuse the current certificate of {{ $labels.identity }}."
          action: "Have the servers that the log names load the new CA, which for Vault takes a restart."
          manual: docs/reloading.md#when-a-server-refuses-the-new-certificate

      # One stray refusal leaves the window before the `for` is up.
      - alert: FreshtlsHandshakesRefused
        expr: increase(freshtls_handshakes_total{result=~"refused|untrusted"}[3m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Handshakes of {{ $labels.identity }} keep ending as {{ $labels.result }}."
          action: "Run freshtls check on that host, and do what it says."
          manual: docs/check.md#findings

      # A tenth of the lifetime, but no earlier than 30 days before.
      - alert: FreshtlsCaNearExpiry
        expr: |
          freshtls_cert_not_after_timestamp_seconds{role=~"ca|chain"} - time()
            < clamp_max(0.1 * (freshtls_cert_not_after_timestamp_seconds - freshtls_cert_not_before_timestamp_seconds), 30 * 86400)
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.identity }} expires soon."
          action: "Rotate that CA now, since every certificate under it ends with it."
          manual: docs/rotating-a-ca.md#rotating-a-ca

      - alert: FreshtlsTokenRenewalFailing
        expr: freshtls_last_renewal_successful{kind="token"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The token {{ $labels.identity }} cannot be renewed."
          action: "Unseal Vault, or give the process a new token or secret ID."
          manual: docs/credentials.md#logging-in-to-vault

      - alert: FreshtlsCrlOverdue
        expr: freshtls_crl_next_update_timestamp_seconds < time()
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A revocation list of {{ $labels.identity }} is overdue."
          action: "Fetch each issuer's list again, and find out why that has stopped."
          manual: docs/servers.md#revocation

      # Name the scrape job freshtls-proxy, or change it here.
      - alert: FreshtlsProxyDown
        expr: up{job="freshtls-proxy"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The proxy at {{ $labels.instance }} is down, so its clients wait or fail."
          action: "Read journalctl -p err -u freshtls-proxy, and start the unit."
          manual: docs/proxy.md#stops-and-restarts

      - alert: FreshtlsProxyFailingRequests
        expr: |
          sum without (class) (rate(freshtls_proxy_requests_total{class="5xx"}[5m]))
            > 0.1 * sum without (class) (rate(freshtls_proxy_requests_total[5m]))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Over a tenth of the requests on route {{ $labels.route }} fail."
          action: "Mend the upstream error that /status shows for that route."
          manual: docs/proxy.md#watching-it

      - alert: FreshtlsRouteWaiting
        expr: freshtls_proxy_route_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Route {{ $labels.route }} cannot load its identity or listen."
          action: "Supply the file or free the address that /status names."
          manual: docs/proxy.md#the-route-file

      - alert: FreshtlsRouteFileFailing
        expr: freshtls_proxy_last_reload_successful == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The route file has a mistake, and the proxy would not start with it."
          action: "Correct the line that /status names, and reload the unit."
          manual: docs/proxy.md#the-route-file

      - alert: FreshtlsCheckCritical
        expr: freshtls_check_status == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "freshtls check finds a fault with {{ $labels.identity }}."
          action: "Run freshtls check on that host, and do what it says."
          manual: docs/check.md#findings

      # Name the scrape job freshtls-renew, or change it here.
      - alert: FreshtlsRenewDown
        expr: up{job="freshtls-renew"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "freshtls renew at {{ $labels.instance }} is down, so its certificates will expire."
          action: "Read journalctl -p err -u freshtls-renew, and start the unit."
          manual: docs/running-a-cluster.md#being-on-call

      # The loop plans every second, and its longest step takes under a minute.
      - alert: FreshtlsRenewStalled
        expr: time() - freshtls_renew_last_plan_timestamp_seconds > 300
        labels:
          severity: critical
        annotations:
          summary: "The renewal of {{ $labels.identity }} has stalled."
          action: "Look for a dead mount under its directory, or a command that hangs."
          manual: docs/running-a-cluster.md#being-on-call

      # A quarter of the way from due to the end. There is no `for`, which a short lifetime would not outlast.
      - alert: FreshtlsRenewLate
        expr: |
          time() - freshtls_renew_due_timestamp_seconds
            > 0.25 * (freshtls_renew_end_timestamp_seconds - freshtls_renew_due_timestamp_seconds)
        labels:
          severity: critical
        annotations:
          summary: "The certificate of {{ $labels.identity }} is overdue for renewal."
          action: "Mend what /status reports for the step issue or try, and reload the unit."
          manual: docs/running-a-cluster.md#being-on-call

      # The files are new, so no expiry shows, but the process may still serve the old ones.
      - alert: FreshtlsRenewNotServed
        expr: freshtls_renew_confirmed == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The process of {{ $labels.identity }} is not known to use valid files."
          action: "Start the process, or mend what /status reports for the step signal or verify."
          manual: docs/running-a-cluster.md#being-on-call

      - alert: FreshtlsRenewConfigFailing
        expr: freshtls_renew_last_reload_successful == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The config of freshtls renew has a mistake, and it would not start with it."
          action: "Correct the line that /status names, and reload the unit."
          manual: docs/renew.md#freshtls-renew

      - alert: FreshtlsRenewStepFailing
        expr: freshtls_renew_last_step_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.step }} step of {{ $labels.identity }} keeps failing."
          action: "Mend what /status reports for that step, such as a sealed Vault or a dead secret ID."
          manual: docs/running-a-cluster.md#being-on-call

      - alert: FreshtlsRenewRolledBack
        expr: increase(freshtls_renew_steps_total{step="roll_back",result="done"}[30m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "New files of {{ $labels.identity }} broke their process, and the old ones are back."
          action: "Correct the role or the names before the old certificate ends, and reload the unit."
          manual: docs/renew.md#what-it-does
